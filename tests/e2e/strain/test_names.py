"""Callers that never use a name twice, under the memory cap."""

from contextlib import ExitStack

import pytest
import vitals
from caller import Connection
from dialects import ask
from issuer import Issuer, unsigned_token
from outcomes import crowd, judge

FILLING, MEASURED, CALLERS = 10_000, 30_000, 8
# Less than half of what it would take to keep each name.
GROWTH_MIB = 3
BUDGETS = {"requests": "1M/s", "tokens": "100M/s", "concurrent": 100}
KEYED = {"tenants": {"good": {"api_keys": "good"}}}
NAMED = {"identity": {"max_tenants": 1000}, "tenants": KEYED["tenants"] | {"default": {"limits": BUDGETS}}}
NAMES = {
    "idempotency keys": ({}, "ok", lambda name: ask(tokens=2048, headers={"idempotency-key": name})),
    "cacheable prompts": ({}, "ok", lambda name: ask(name * 16, 2048, temperature=0)),
    "credentials": ({}, "ok", lambda name: ask(tokens=2048, temperature=0, headers={"x-api-key": name})),
    "wrong keys": (KEYED, "invalid_api_key", lambda name: ask(headers={"x-api-key": name})),
    "forged tokens": (
        KEYED,
        "invalid_api_key",
        lambda name: ask(headers={"x-api-key": unsigned_token(name, name) + ".AA"}),
    ),
    "sessions": ({}, "ok", lambda name: ask(headers={"x-sluicegate-session": name})),
    "models": ({}, "ok", lambda name: ask(model=name)),
    "tenants": (NAMED, "ok", lambda name: ask(headers={"x-tenant": name})),
}


@pytest.mark.parametrize("kind", NAMES)
def test_endless_distinct_names(capped, tmp_path, kind):
    sections, expected, request_with = NAMES[kind]
    if kind == "forged tokens":
        sections = {"jwt": Issuer(tmp_path).policy, "tenants": sections["tenants"] | {"pods": {"subjects": "*"}}}
    gateway, sizes = capped(**sections), []

    async def flood():
        with ExitStack() as held:
            free = [held.enter_context(await Connection.open(gateway.url)) for _ in range(CALLERS)]

            async def attempt(name):
                request, connection = request_with(name.ljust(250, "x")), free.pop()
                try:
                    return judge(request, await connection.exchange(request))
                finally:
                    free.append(connection)

            outcomes = await crowd(FILLING, CALLERS, lambda number: attempt(f"early-{number}"))
            sizes.append(vitals.memory(gateway.gateway, "RssAnon"))
            outcomes += await crowd(MEASURED, CALLERS, lambda number: attempt(f"late-{number}"))
            sizes.append(vitals.memory(gateway.gateway, "RssAnon"))
            return outcomes

    gateway.endures(flood(), {expected}, set())
    print(f"the heap went from {sizes[0]:.1f} to {sizes[1]:.1f} MiB over the last {MEASURED} names")
    assert sizes[1] - sizes[0] < GROWTH_MIB
