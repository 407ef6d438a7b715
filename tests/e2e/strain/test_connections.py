"""More connections than there is memory or there are descriptors for."""

import asyncio
from contextlib import ExitStack, suppress

import pytest
import vitals
from caller import Connection
from dialects import ask
from outcomes import call, crowd, judge
from parts import Engine


@pytest.mark.parametrize("used", [False, True], ids=["silent", "used once"])
def test_many_idle_connections(capped, used):
    gateway, request = capped(), ask()

    async def flood():
        with ExitStack() as held:

            async def connect(_):
                connection = held.enter_context(await Connection.open(gateway.url))
                return judge(request, await connection.exchange(request)) if used else "connected"

            outcomes = await crowd(15_000, 32, connect)
            # A connection makes way once it has been idle for half a second.
            await asyncio.sleep(0.6)
            assert await gateway.serves_a_good_caller() == "ok"
            print(f"\nwhile they are idle: {vitals.summary(gateway.gateway)}", end="")
            return outcomes

    gateway.endures(flood(), {"ok" if used else "connected"}, {"overloaded"})


def test_long_heads_that_never_end(capped):
    gateway, head = capped(), ask(headers={"x-padding": "x" * 60_000}).head()[:-2]

    async def stall(_):
        with await Connection.open(gateway.url) as connection, suppress(ConnectionError):
            connection.writer.write(head)
            await connection.reader.read()
        return "dropped"

    gateway.endures(crowd(5000, 5000, stall), {"dropped"}, set())


def test_running_out_of_descriptors(capped, stack, tmp_path):
    gateway = capped(stack.enter_context(Engine(tmp_path, "--seats", "256")).url, open_files=128)
    requests = [ask(tokens=25, stream=stream) for stream in (False, True)]
    flood = crowd(1500, 400, lambda number: call(gateway.url, requests[number % 2]))
    gateway.endures(flood, {"ok"}, {"overloaded"})
    status = gateway.gateway.status()
    assert status["reloads"]["failed"] == 0, "the policy was blamed"
    [backend] = status["pools"]["p"]["backends"]
    assert backend["failures"] == 0, "the engine was blamed"
