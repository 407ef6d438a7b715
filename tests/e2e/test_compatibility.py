"""This gateway honours the entries that release e5cbf55 left in a real Valkey."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
from parts import Engine, Gateway, Valkey
from store_fixture import Answer, kind_of, load, send, start_gateway

RECORDING = json.loads((Path(__file__).parents[1] / "fixtures/e5cbf55/store.json").read_text())


@dataclass
class Upgrade:
    """A new gateway and a new engine, beside the old release's store."""

    gateway: Gateway
    engine: Engine
    valkey: Valkey

    def repeat(self, name: str) -> Answer:
        return send(self.gateway.url, RECORDING["requests"][name])

    def forget(self, kind: str) -> None:
        self.valkey.ask("DEL", *(key for key in RECORDING["entries"] if kind_of(key) == kind))


@pytest.fixture
def upgrade(tmp_path: Path) -> Iterator[Upgrade]:
    with (
        Valkey(tmp_path) as valkey,
        Engine(tmp_path, "--decode-rate", "10000") as engine,
        start_gateway(tmp_path, RECORDING["policy"], engine, valkey) as gateway,
    ):
        gateway.ready()
        # Last, because the recorded leases have only seconds left.
        load(valkey, RECORDING)
        yield Upgrade(gateway, engine, valkey)


def test_the_recording_has_every_kind_of_entry() -> None:
    kinds = {kind_of(key) for key in RECORDING["entries"]}
    assert kinds == {"requests", "tokens", "concurrent", "answer", "purges", "idempotency"}


def test_cached_answers_are_served(upgrade: Upgrade) -> None:
    for name in ("cached whole", "cached stream", "cached message"):
        answer = upgrade.repeat(name)
        assert (answer.status, answer.body) == (200, RECORDING["answers"][name])
        assert answer.headers["cache-status"].startswith("sluicegate; hit")
    assert upgrade.engine.requests() == 0


def test_finished_idempotency_keys_are_replayed(upgrade: Upgrade) -> None:
    for name, content_type in (("keyed whole", "application/json"), ("keyed stream", "text/event-stream")):
        answer = upgrade.repeat(name)
        assert (answer.status, answer.body) == (200, RECORDING["answers"][name])
        assert (answer.headers["idempotent-replayed"], answer.headers.get_content_type()) == ("true", content_type)
    assert upgrade.engine.requests() == 0


def test_a_finished_idempotency_key_is_refused_for_another_body(upgrade: Upgrade) -> None:
    request = RECORDING["requests"]["keyed whole"]
    assert send(upgrade.gateway.url, request | {"body": request["body"] + " "}).code == "idempotency_key_reused"


@pytest.mark.parametrize(
    ("name", "kind", "code"),
    [
        ("out of requests", "requests", "rate_limited"),
        ("out of tokens", "tokens", "token_limited"),
        ("busy", "concurrent", "too_many_concurrent"),
    ],
)
def test_a_tenants_spent_budget_holds(upgrade: Upgrade, name: str, kind: str, code: str) -> None:
    answer = upgrade.repeat(name)
    assert (answer.status, answer.code, upgrade.engine.requests()) == (429, code, 0)
    upgrade.forget(kind)
    assert upgrade.repeat(name).status == 200


def test_the_overall_budgets_go_on_from_their_balances(upgrade: Upgrade) -> None:
    def balance(kind: str) -> int:
        return int(float(RECORDING["entries"][f"sluicegate:v1:{kind}:{{all}}"]["value"]["balance"]))

    # This tenant has no budgets of its own, and its request misses the cache.
    headers = upgrade.repeat("purged").headers
    assert int(headers["x-ratelimit-remaining-requests"]) == balance("requests") - 1
    assert 0 < balance("tokens") - int(headers["x-ratelimit-remaining-tokens"]) < 20


@pytest.mark.parametrize("is_purged", [True, False])
def test_a_purge_hides_the_answer_before_it(upgrade: Upgrade, is_purged: bool) -> None:
    if not is_purged:
        upgrade.forget("purges")
    assert upgrade.repeat("purged").status == 200
    assert upgrade.engine.requests() == int(is_purged)
