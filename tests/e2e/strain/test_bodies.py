"""Request bodies that are large, many or slow, under the memory cap."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import vitals
from caller import Connection
from dialects import ask
from outcomes import call, crowd, judge
from parts import Engine

BUSY = {"overloaded", "too_many_concurrent"}
either_framing = pytest.mark.parametrize("chunked", [False, True], ids=["declared", "chunked"])


def of_size(kibibytes, chunked, **more):
    return replace(ask("word" * 256 * kibibytes, **more), chunked=chunked)


@either_framing
def test_a_flood_of_large_bodies(capped, stack, tmp_path, chunked):
    gateway = capped(stack.enter_context(Engine(tmp_path, "--prefill-rate", "inf", "--seats", "256")).url)
    requests = [of_size(size, chunked, tokens=20, stream=size % 2 == 1) for size in (300, 1101, 4200, 8001, 9000)]

    async def flood():
        outcomes = await crowd(1500, 300, lambda number: call(gateway.url, requests[number % len(requests)]))
        # In a crowd, a chunked body usually runs out of room before it is seen to be too large.
        outcomes[await call(gateway.url, requests[-1])] += 1
        return outcomes

    gateway.endures(flood(), {"ok", "overloaded", "body_too_large"}, BUSY)


@either_framing
def test_connections_that_stay_idle_after_a_large_body(capped, chunked):
    gateway, request = capped(), of_size(1024, chunked)

    async def flood():
        with ExitStack() as held:

            async def upload(_):
                return judge(request, await held.enter_context(await Connection.open(gateway.url)).exchange(request))

            outcomes = await crowd(1500, 4, upload)
            print(f"\nwhile they are idle: {vitals.summary(gateway.gateway)}", end="")
            outcomes[await gateway.serves_a_good_caller()] += 1
            return outcomes

    gateway.endures(flood(), {"ok"}, set())


def test_uploads_that_trickle(capped):
    gateway, request = capped(), of_size(1024, chunked=False)
    flood = crowd(2000, 2000, lambda _: call(gateway.url, request, piece=1024, pause=1))
    gateway.endures(flood, {"upload_timeout"}, BUSY)


@either_framing
def test_uploads_that_stall_near_their_end(capped, chunked):
    gateway, request = capped(), of_size(600, chunked)
    flood = crowd(1000, 1000, lambda _: call(gateway.url, request, piece=520 << 10, pause=50))
    gateway.endures(flood, {"upload_timeout", "overloaded"}, BUSY)
