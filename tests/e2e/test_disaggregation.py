"""Prefill/decode handoffs between real vLLM engines and between real SGLang engines. NIXL moves the KV cache."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from parts import Gateway, eventually
from real_engines import RealEngine, disaggregated
from sdk_calls import CASES, ROUTES, ask, call, together


@dataclass
class Fleet:
    """The tests that kill an engine come last."""

    prefill: RealEngine
    spare_prefill: RealEngine
    decoder: RealEngine
    # It can serve plain requests, to compare with.
    spare_decoder: RealEngine


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def fleet(request, folder):
    kind = request.param
    options = [disaggregated(kind, role) for role in ("prefill", "prefill", "decode")]
    options.append(disaggregated(kind, "decode") if kind == "vllm" else ("", {}))
    with ExitStack() as stack:
        engines = [stack.enter_context(RealEngine(folder, kind, each)) for each in options]
        yield Fleet(*(engine.ready() for engine in engines))


def gateway_to(folder, decoders, prefills, **prefill):
    prefill["backends"] = [engine.url for engine in prefills]
    return Gateway(folder, {"pools": {"smol": {"backends": [engine.url for engine in decoders], "prefill": prefill}}})


def long(topic):
    """About 1,000 tokens, which begin as no other topic's do."""
    return f"{topic}: " + "Tell me about locks and weirs. " * 125


def handoffs(gateway):
    counts = gateway.status()["pools"]["smol"]["prefill"]["handoffs"]
    return {result: count for result, count in counts.items() if count}


def assert_idle(gateway):
    pool = eventually(lambda: (pool := gateway.status()["pools"]["smol"])["prefill"]["in_flight"] == 0 and pool)
    assert pool["in_flight"] == pool["queued"] == pool["prefill"]["queued"] == 0


def transfers(decoder):
    name = "vllm:nixl_bytes_transferred_count" if decoder.kind == "vllm" else "sglang:num_requests_total"
    return sum(decoder.metric(name))


@pytest.mark.parametrize("stream", [False, True])
def test_the_answer_is_that_of_a_plain_request(folder, fleet, stream):
    def answer(server):
        return {case: ask(server, *case, 12, stream, preamble=long((case, stream))) for case in CASES}

    before = transfers(fleet.decoder)
    with gateway_to(folder, [fleet.decoder], [fleet.prefill]) as gateway:
        assert answer(gateway.ready()) == answer(fleet.spare_decoder)
        assert handoffs(gateway) == {"handed_off": len(CASES)}
        assert_idle(gateway)
    eventually(lambda: transfers(fleet.decoder) - before == len(CASES), 20)


def test_a_short_prompt_is_handed_off_only_if_the_decoder_needs_that(folder, fleet):
    with gateway_to(folder, [fleet.decoder], [fleet.prefill]) as gateway:
        assert ask(gateway.ready(), "chat", "words", 8) == ask(fleet.spare_decoder, "chat", "words", 8)
        assert handoffs(gateway) == {"short" if fleet.decoder.kind == "vllm" else "handed_off": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_the_cached_tokens_are_the_prefill_engines(folder, fleet, stream):
    with gateway_to(folder, [fleet.decoder], [fleet.prefill], min_tokens=0) as gateway:
        for route in ROUTES:
            for ending in ("Why?", "How?"):
                call(gateway.ready(), route, [{"role": "user", "content": long((route, stream)) + ending}], 4, stream)
        records = eventually(lambda: len(found := gateway.records()) == 2 * len(ROUTES) and found)
    assert all(record["handoff"] == "handed_off" for record in records)
    assert [round((record["cached_tokens"] or 0) / record["input_tokens"]) for record in records] == [0, 1] * len(
        ROUTES
    )


def test_a_batch_of_prompts_is_served(folder, fleet):
    with gateway_to(folder, [fleet.decoder], [fleet.prefill]) as gateway:
        batch = {"model": "smol", "prompt": [long("first"), long("second")], "max_tokens": 6, "temperature": 0}
        replies = [server.openai().completions.create(**batch) for server in (gateway.ready(), fleet.spare_decoder)]
        assert replies[0].choices == replies[1].choices
        assert handoffs(gateway) == {"unsupported" if fleet.decoder.kind == "vllm" else "handed_off": 1}


def test_killing_a_prefill_engine_under_load_loses_no_request(folder, fleet):
    """vLLM's decoder can do it all, so there the only prefill engine is killed."""
    prefills = [fleet.spare_prefill] + ([fleet.prefill] if fleet.decoder.kind == "sglang" else [])
    cases = [(user, turn) for user in range(8) for turn in range(6)]

    def answer(server, case):
        return ask(server, ROUTES[case[0] % 4], "words", 6, case[0] < 4, preamble=long(case))

    def attempts():
        return gateway.status()["pools"]["smol"]["prefill"]["backends"][0]

    with gateway_to(folder, [fleet.decoder], prefills) as gateway, ThreadPoolExecutor(8) as threads:
        gateway.ready()
        answers = [threads.submit(answer, gateway, case) for case in cases]
        eventually(lambda: (engine := attempts())["attempts"] >= 8 and engine["in_flight"] > 0)
        fleet.spare_prefill.kill()
        answers = [answer.result() for answer in answers]
        print(handoffs(gateway), "slowest:", max(record["total_ms"] for record in gateway.records()), "ms")
        assert attempts()["failures"] > 0
        assert_idle(gateway)
    assert answers == together(lambda case: answer(fleet.spare_decoder, case), cases)


def test_killing_a_decoder_mid_answer_resumes_on_another(folder, fleet):
    """On SGLang, the other one is the engine that takes no handoff."""
    cases = [(route, number) for route in ("chat", "completions") for number in range(4)]
    under_way = threading.Semaphore(0)

    def answer(server, case, on_event=lambda event: event):
        return ask(server, case[0], "words", 150, on_event=on_event, preamble=long(case))

    def stream(case):
        counter = itertools.count(1)

        def on_event(event):
            if next(counter) == 8:
                under_way.release()
            return event

        return answer(gateway, case, on_event)

    with (
        gateway_to(folder, [fleet.decoder, fleet.spare_decoder], [fleet.prefill], min_tokens=0) as gateway,
        ThreadPoolExecutor(len(cases)) as threads,
    ):
        gateway.ready()
        streams = [threads.submit(stream, case) for case in cases]
        assert all(under_way.acquire(timeout=60) for _ in cases)
        fleet.decoder.kill()
        answers = [stream.result() for stream in streams]
        records = eventually(lambda: len(found := gateway.records()) == len(cases) and found)
        assert_idle(gateway)
    resumed = [record for record in records if record["attempts"] > 1]
    assert resumed and all(record["backend"] == fleet.spare_decoder.url for record in resumed)
    assert {record["handoff"] for record in resumed} == {
        "handed_off" if fleet.decoder.kind == "vllm" else "unsupported"
    }
    assert answers == together(lambda case: answer(fleet.spare_decoder, case), cases)
