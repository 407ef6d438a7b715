"""Thousands of slow streams at once."""

import asyncio
from contextlib import ExitStack

import vitals
from caller import Connection
from dialects import ask
from outcomes import crowd, judge
from parts import Gateway, get

STREAMS = 8000


def test_eight_thousand_streams_at_once(stack, tmp_path, mock):
    policy = {"pools": {"p": {"backends": mock, "concurrency": STREAMS, "timeouts": {"idle": "5m"}}}}
    gateway = stack.enter_context(Gateway(tmp_path, policy)).ready()
    baseline, before = vitals.resting_descriptors(gateway), vitals.memory(gateway)
    request, begun = ask("word " * 200, 5, stream=True, pause=2), []

    async def begin(held):
        connection = held.enter_context(await Connection.open(gateway.url))
        await connection.send(request)
        begun.append((connection, await connection.receive_head()))
        return "begun"

    async def finish(number):
        connection, reply = begun[number]
        return judge(request, await connection.receive_body(reply))

    async def hold():
        with ExitStack() as held:
            assert await crowd(STREAMS, 32, lambda _: begin(held)) == {"begun": STREAMS}
            at_once = gateway.status()["in_flight"]
            print(f"\n{at_once} streams at once: {vitals.summary(gateway)}")
            get(f"{mock}/release")
            return at_once, await crowd(STREAMS, STREAMS, finish)

    at_once, outcomes = asyncio.run(hold())
    each = (vitals.memory(gateway, "VmHWM") - before) * 1024 / STREAMS
    left = vitals.leftovers(gateway, baseline)
    print(f"{dict(outcomes)}, at {each:.0f} KiB each; afterwards: {vitals.summary(gateway)}")
    assert (at_once, outcomes, left) == (STREAMS, {"ok": STREAMS}, {})
