#!/usr/bin/env python3
"""Rewrites `definitions` in values.schema.json from policies/schema.json. The rest of that file is written by hand.

An editor only underlines what the policy's schema rejects, but Helm refuses to install it. So the copy is widened to
everything that the gateway accepts. With --check, nothing is written, and a stale file is an error.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

VALUES_SCHEMA = Path(__file__).with_name("values.schema.json")
POLICY_SCHEMA = Path(__file__).resolve().parents[2] / "policies/schema.json"

ANNOTATIONS = {"$schema", "title", "description", "default", "examples"}
SCALARS = ["string", "number", "boolean"]
# A bare number is a mistake in these. In any other value, the gateway reads a number or a boolean as text.
NEED_A_UNIT = {"Time", "Wait", "Rate", "CostLimit"}
# Blank text leaves an optional key unset, and a variable may expand to anything.
BLANK_OR_VARIABLE = r"^\s*$|\$\{"
UNSET = {"$ref": "#/definitions/Unset"}


def any_spelling(choices: list[str]) -> str:
    """A pattern for the choices in any letter case, and with any separators."""
    words = ("[-_. ]*".join(f"[{c}{c.upper()}]" for c in re.sub("[-_. ]", "", choice)) for choice in choices)
    return rf"^[-_.\s]*({'|'.join(words)})[-_.\s]*$|{BLANK_OR_VARIABLE}"


def widen(schema: Any, *, scalars: bool = True) -> Any:
    """Alternatives become `if` and `else`, so that Helm's error names the mistake and not every alternative."""
    if isinstance(schema, bool):
        return schema
    match schema:
        case {"anyOf": [{"enum": choices}, {"pattern": _}]}:
            return {"if": {"type": "string", "pattern": any_spelling(choices)}, "else": {"enum": choices}}
        case {"anyOf": [optional, {"type": "null"}]}:
            return {"if": UNSET, "else": widen(optional)}
        case {"allOf": [only]}:
            return widen(only)

    wide = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
    for key, value in wide.items():
        if key in ("properties", "patternProperties"):
            wide[key] = {name: widen(member) for name, member in value.items()}
        elif key in ("anyOf", "allOf", "oneOf"):
            wide[key] = [widen(alternative) for alternative in value]
        elif key in ("items", "else", "additionalProperties"):
            wide[key] = widen(value)
    types = [wide["type"]] if isinstance(wide.get("type"), str) else wide.get("type", [])
    if scalars and {*types} & {*SCALARS, "integer"}:
        wide["type"] = SCALARS + ["null"] * ("null" in types)
    return wide


def definitions() -> dict[str, Any]:
    policy = json.loads(POLICY_SCHEMA.read_text())
    parts = policy.pop("definitions")
    # The chart has a default pool.
    policy.pop("required", None)
    own = {"Policy": widen(policy), "Unset": {"type": ["string", "null"], "pattern": BLANK_OR_VARIABLE}}
    return own | {name: widen(part, scalars=name not in NEED_A_UNIT) for name, part in sorted(parts.items())}


def dump(value: Any, indent: str = "") -> str:
    """JSON in which only a long object is split over lines."""
    line = json.dumps(value)
    if not isinstance(value, dict) or len(line) <= 120:
        return line
    members = (f"{indent}  {json.dumps(key)}: {dump(member, indent + '  ')}" for key, member in value.items())
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check, current = parser.parse_args().check, json.loads(VALUES_SCHEMA.read_text())
    fresh = current | {"definitions": definitions()}
    if not check:
        VALUES_SCHEMA.write_text(dump(fresh) + "\n")
    elif fresh != current:
        sys.exit("values.schema.json is stale; run deploy/chart/update_schema.py")


if __name__ == "__main__":
    main()
