"""The official SDKs get through the gateway what they get from vLLM and SGLang themselves, also when one is killed."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from signal import SIGHUP

import anthropic
import openai
import pytest
from parts import Gateway, eventually
from real_engines import RealEngine
from sdk_calls import CASES, ROUTES, Answer, ask, call, together

# The routes on which each engine can go on from a text.
CONTINUES = {"vllm": {"chat", "completions", "responses"}, "sglang": {"chat", "completions"}}


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def real(request, folder):
    """Three engines. The last two are there to be killed."""
    with ExitStack() as stack:
        engines = [stack.enter_context(RealEngine(folder, request.param)) for _ in range(3)]
        yield [engine.ready() for engine in engines]


def gateway_to(folder, *engines, **pool):
    return Gateway(folder, {"pools": {"smol": {"backends": [engine.url for engine in engines]} | pool}})


@pytest.mark.parametrize("stream", [False, True])
def test_the_text_and_usage_are_the_engines_own(folder, real, stream):
    with gateway_to(folder, real[0]) as gateway:
        direct = together(lambda case: ask(real[0], *case, 12, stream), CASES)
        through = together(lambda case: ask(gateway.ready(), *case, 12, stream), CASES)
        assert dict(zip(CASES, through, strict=True)) == dict(zip(CASES, direct, strict=True))
        assert gateway.status()["pools"]["smol"]["backends"][0]["engine"] == real[0].kind
    for (route, kind), answer in zip(CASES, direct, strict=True):
        assert answer.calls if "call" in kind else answer.reasoning if kind == "reasoning" else answer.text, (
            route,
            kind,
        )


@pytest.mark.parametrize("stream", [False, True])
def test_later_turns_hit_the_cache(folder, real, stream):
    def converse(route):
        turns = [{"role": "user", "content": f"{route} {stream}: " + "Tell me about locks and weirs. " * 160}]
        for _ in range(3):
            answer = call(gateway, route, turns, 6, stream)
            turns += [{"role": "assistant", "content": answer.text}, {"role": "user", "content": "Go on."}]

    def records():
        found = gateway.records()
        return found if len(found) == 3 * len(ROUTES) else None

    with gateway_to(folder, *real) as gateway:
        gateway.ready()
        together(converse, ROUTES)
        by_route = {}
        for record in eventually(records):
            by_route.setdefault(record["path"], []).append(record)
    for turns in by_route.values():
        assert all(turn["cached_tokens"] > 0.85 * turn["input_tokens"] for turn in turns[1:]), turns


def test_callers_mistakes_shut_out_nobody_else(folder, real):
    with gateway_to(folder, real[0]) as gateway:
        for number in range(6):
            with pytest.raises(openai.APIError, match="maximum|breaker"):
                list(
                    gateway.ready()
                    .openai()
                    .responses.create(model="smol", input=f"{number} " + "a " * 9000, stream=True)
                )
        assert ask(gateway, "responses", "words", 4).text


@pytest.mark.parametrize(("signal", "doomed"), [("SIGKILL", 1), ("SIGTERM", 2)])
def test_a_stream_whose_engine_is_stopped_is_exact_or_an_error(folder, real, signal, doomed):
    survivor, doomed, length = real[0], real[doomed], 240
    unbroken = together(lambda case: ask(survivor, *case, length), CASES)
    under_way = threading.Semaphore(0)

    def stream(case):
        count = 0

        def on_event(event):
            nonlocal count
            count += 1
            if count == (1 if case[1] == "a call" else 12):
                under_way.release()
            return event

        try:
            return ask(gateway, *case, length, on_event=on_event)
        except (openai.APIError, anthropic.APIError) as error:
            return error

    with gateway_to(folder, doomed, concurrency=32) as gateway, ThreadPoolExecutor(len(CASES)) as threads:
        eventually(lambda: gateway.status()["pools"]["smol"]["backends"][0]["engine"])
        streams = [threads.submit(stream, case) for case in CASES]
        # A call alone may be held back by the engine's parser until it is whole.
        for _ in [case for case in CASES if case[1] != "a call"]:
            assert under_way.acquire(timeout=60)
        pool = {"backends": [doomed.url, survivor.url], "concurrency": 32}
        gateway.file.write_text(json.dumps({"pools": {"smol": pool}}))
        gateway.process.send_signal(SIGHUP)
        eventually(lambda: len(gateway.status()["pools"]["smol"]["backends"]) == 2)
        doomed.kill() if signal == "SIGKILL" else doomed.process.terminate()
        results = [stream.result() for stream in streams]

    exact = set()
    for case, result, expected in zip(CASES, results, unbroken, strict=True):
        if isinstance(result, Answer):
            assert result == expected, case
            exact.add(case)
    texts = {case for case in CASES if case[1] in ("words", "characters", "text and a call")}
    if (real[0].kind, signal) == ("sglang", "SIGTERM"):
        assert exact == set(CASES), "SGLang finishes its streams"
    else:
        assert exact & texts == {case for case in texts if case[0] in CONTINUES[real[0].kind]}
