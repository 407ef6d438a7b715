"""An editor's validator agrees with `check`."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

POLICIES = Path(__file__).parents[2] / "policies"
VALIDATOR = jsonschema.Draft7Validator(json.loads((POLICIES / "schema.json").read_text()))


@pytest.mark.parametrize("file", sorted(POLICIES.glob("*.yaml")), ids=lambda file: file.name)
def test_the_shipped_policies_fit_the_schema(file):
    VALIDATOR.validate(yaml.safe_load(file.read_text()))


@pytest.mark.parametrize(
    ("pool", "valid"),
    [
        ("{backends: a, routing: Round-Robin, queue: , concurrency: '${N}'}", True),
        ("{backends: a, routing: random}", False),
        ("{backends: a, concurency: 2}", False),
        ("{backends: [{weight: 2}]}", False),
        ("{backends: a, timeouts: {idle: 30}}", False),
    ],
)
def test_the_schema_is_as_forgiving_and_as_strict_as_check(pool, valid):
    assert VALIDATOR.is_valid(yaml.safe_load(f"pools: {{p: {pool}}}")) == valid
