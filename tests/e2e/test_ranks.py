"""Real vLLM and SGLang, each with two data-parallel ranks behind one port."""

import pytest
from parts import Gateway, eventually
from real_engines import RealEngine, two_ranks
from sdk_calls import ROUTES, ask, call, together

CONVERSATIONS, TURNS = 10, 4


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def engine(request, folder):
    with RealEngine(folder, request.param, two_ranks(request.param)) as engine:
        yield engine.ready()


def gateway_to(folder, server, **pool):
    return Gateway(folder, {"pools": {"smol": {"backends": [server.url]} | pool}})


def ranks(gateway):
    return gateway.status()["pools"]["smol"]["backends"][0]["ranks"]


def later_misses(gateway, topic):
    """How many of the 30 later turns of ten conversations missed the cache."""

    def converse(number):
        turns = [{"role": "user", "content": f"{topic} {number}: " + "Tell me about locks and weirs. " * 100}]
        for _ in range(TURNS):
            answer = call(gateway, ROUTES[number % len(ROUTES)], turns, 4 + number, stream=number % 3 > 0)
            turns += [{"role": "assistant", "content": answer.text}, {"role": "user", "content": "Go on."}]

    together(converse, range(CONVERSATIONS))
    records = eventually(lambda: len(found := gateway.records()) == CONVERSATIONS * TURNS and found)
    misses = sum((record["cached_tokens"] or 0) < record["input_tokens"] / 2 for record in records) - CONVERSATIONS
    print(topic, "missed", misses, "of", CONVERSATIONS * (TURNS - 1))
    return misses


def generated_by_rank(engine):
    return engine.metric("vllm:generation_tokens_total" if engine.kind == "vllm" else "sglang:realtime_tokens_total")


def test_later_turns_stay_on_their_rank_and_both_ranks_work(folder, engine):
    with gateway_to(folder, engine) as gateway:
        eventually(lambda: len(ranks(gateway)) == 2)
        assert later_misses(gateway, "direct") <= 2
        assert all(rank["attempts"] >= 2 * TURNS and rank["kv_capacity_tokens"] == 65536 for rank in ranks(gateway))
    assert sum(tokens > 40 for tokens in generated_by_rank(engine)) >= 2


def test_without_ranks_they_do_not(folder, engine):
    with gateway_to(folder, engine, ranks="off") as gateway:
        assert later_misses(gateway.ready(), "off") > 2


def test_an_engine_sidecar_chooses_the_rank(folder, engine):
    with gateway_to(folder, engine) as sidecar, gateway_to(folder, sidecar.ready()) as gateway:
        eventually(lambda: len(ranks(sidecar)) == 2)
        assert later_misses(gateway.ready(), "sidecar") <= 2
        assert ranks(gateway) == [] and all(rank["attempts"] > 0 for rank in ranks(sidecar))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_rank_that_the_engine_lacks_costs_no_request(folder, engine, route, stream):
    with gateway_to(folder, engine, ranks=3, routing="round_robin") as gateway:
        eventually(lambda: len(ranks(gateway)) == 3)
        assert len({ask(gateway, route, "words", 3, stream).text for _ in range(4)}) == 1
        assert len(ranks(gateway)) == 2
        assert gateway.status()["pools"]["smol"]["backends"][0]["failures"] == 0
