"""Callers that never read their answers, under the memory cap."""

import asyncio
from contextlib import ExitStack

import pytest
from caller import Connection
from capped import CONCURRENT
from dialects import ask
from outcomes import crowd, guarded, judge

ANSWERS = {
    "stream": lambda _: ask(tokens=2**20, stream=True),
    "stream of long events": lambda _: ask(tokens=2**24, stream=True, tokens_per_event=256),
    "stream of 7 MiB events": lambda _: ask(tokens=7 << 20, stream=True, tokens_per_event=7 << 18),
    "stream with a key": lambda it: ask(tokens=2**20, stream=True, headers={"idempotency-key": f"key-{it}"}),
    "cacheable stream": lambda it: ask(f"prompt {it}", 2**20, stream=True, temperature=0),
    "8 MiB whole": lambda _: ask(tokens=2**21),
}


@pytest.mark.parametrize("answer", ANSWERS)
def test_readers_that_never_read(capped, answer):
    gateway = capped()

    async def deaf(number, held):
        request, connection = ANSWERS[answer](number), await Connection.open(gateway.url, window=4096)
        await held.enter_context(connection).send(request)
        reply = await connection.receive_head()
        if reply.status != 200:
            return judge(request, await connection.receive_body(reply))
        connection.writer.transport.pause_reading()
        return "unread"

    async def until_dropped():
        while (await asyncio.to_thread(gateway.gateway.status))["in_flight"]:
            await asyncio.sleep(0.5)
        return "dropped"

    async def flood():
        with ExitStack() as held:
            outcomes = await crowd(CONCURRENT + 50, CONCURRENT + 50, lambda number: deaf(number, held))
            outcomes[await guarded(until_dropped())] += 1
            return outcomes

    gateway.endures(flood(), {"unread", "dropped"}, {"too_many_concurrent", "overloaded"})
