"""The official SDKs get through the gateway what they get from vLLM and SGLang themselves, also when one is killed."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from signal import SIGHUP

import anthropic
import openai
import pytest
from parts import Gateway, eventually
from real_engines import RealEngine

ROUTES = ["chat", "completions", "responses", "messages"]
CALL = '<tool_call>\n{"name": "open_gate", "arguments": {"why": "%s"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"why": {"type": "string"}}}
# The routes on which each engine can go on from a text.
CONTINUES = {"vllm": {"chat", "completions", "responses"}, "sglang": {"chat", "completions"}}


def prompt(kind, length):
    """`<say>` scripts the stand-in's answer. Without it, each word depends on all that came before."""
    words = " ".join(["water"] * length)
    return {
        "words": "Tell me about locks.",
        "characters": f"<say>{'🦩鬱' * (length // 6)}</say>",
        "text and a call": f"<say>Well, {words}.{CALL % 'a boat'}</say>",
        "a call": f"<say>{CALL % words}</say>",
        "reasoning": f"<say><think>{words}</think>Open it.</say>",
    }[kind]


CASES = [
    (route, kind)
    for route in ROUTES
    for kind in ["words", "characters", "text and a call", "a call", "reasoning"]
    if route != "completions" or kind in ("words", "characters")
]


@dataclass
class Answer:
    text: str
    reasoning: str
    calls: list
    usage: tuple
    ending: str


def extras(messages):
    """The reasoning parsers have to be told that an answer begins with reasoning."""
    thinks = "<think>" in messages[0]["content"]
    return {"temperature": 0} | ({"chat_template_kwargs": {"enable_thinking": True}} if thinks else {})


def chat(server, messages, limit, tools, stream, on_event):
    request = {"model": "smol", "messages": messages, "max_tokens": limit, "extra_body": extras(messages)}
    if tools:
        request["tools"] = [{"type": "function", "function": {"name": "open_gate", "parameters": SCHEMA}}]
    create = server.openai().chat.completions.create
    if stream:
        chunks = [on_event(chunk) for chunk in create(stream=True, stream_options={"include_usage": True}, **request)]
        assert len({chunk.id for chunk in chunks}) == 1 and not any(chunk.usage for chunk in chunks[:-1])
        choices, usage = [choice for chunk in chunks for choice in chunk.choices], chunks[-1].usage
        parts = [choice.delta for choice in choices]
    else:
        reply = create(**request)
        choices, usage, parts = reply.choices, reply.usage, [reply.choices[0].message]
    others = [part.model_extra for part in parts]
    arguments = "".join(call.function.arguments or "" for part in parts for call in part.tool_calls or [])
    return Answer(
        "".join(part.content or "" for part in parts),
        "".join(extra.get("reasoning") or extra.get("reasoning_content") or "" for extra in others),
        [json.loads(arguments)] if arguments else [],
        (usage.prompt_tokens, usage.completion_tokens),
        choices[-1].finish_reason,
    )


def completions(server, messages, limit, tools, stream, on_event):
    text = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in messages)
    request = {"model": "smol", "prompt": f"{text}<|im_start|>assistant\n", "max_tokens": limit, "temperature": 0}
    create = server.openai().completions.create
    if stream:
        chunks = [on_event(chunk) for chunk in create(stream=True, stream_options={"include_usage": True}, **request)]
    else:
        chunks = [create(**request)]
    choices, usage = [choice for chunk in chunks for choice in chunk.choices], chunks[-1].usage
    text = "".join(choice.text for choice in choices)
    return Answer(text, "", [], (usage.prompt_tokens, usage.completion_tokens), choices[-1].finish_reason)


def responses(server, messages, limit, tools, stream, on_event):
    request = {"model": "smol", "input": messages, "max_output_tokens": limit, "store": False}
    request["extra_body"] = extras(messages)
    if tools:
        request["tools"] = [{"type": "function", "name": "open_gate", "parameters": SCHEMA}]
    if stream:
        events = [on_event(event) for event in server.openai().responses.create(stream=True, **request)]
        reply = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert reply.id == events[0].response.id
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert text.strip() == reply.output_text.strip()
    else:
        reply = server.openai().responses.create(**request)
    return Answer(
        reply.output_text,
        "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content or []),
        [json.loads(item.arguments) for item in reply.output if item.type == "function_call"],
        (reply.usage.input_tokens, reply.usage.output_tokens),
        reply.status,
    )


def messages(server, messages, limit, tools, stream, on_event):
    request = {"model": "smol", "messages": messages, "max_tokens": limit, "extra_body": extras(messages)}
    if tools:
        request["tools"] = [{"name": "open_gate", "input_schema": SCHEMA}]
    if stream:
        with server.anthropic().messages.stream(**request) as events:
            for event in events:
                on_event(event)
            reply = events.get_final_message()
    else:
        reply = server.anthropic().messages.create(**request)
    usage = reply.usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return Answer(
        "".join(block.text for block in reply.content if block.type == "text"),
        "".join(block.thinking for block in reply.content if block.type == "thinking"),
        [block.input for block in reply.content if block.type == "tool_use"],
        (usage.input_tokens + cached, usage.output_tokens),
        reply.stop_reason,
    )


def ask(server, route, kind, length, stream=True, on_event=lambda event: event):
    turns = [{"role": "user", "content": prompt(kind, length)}]
    return globals()[route](
        server, turns, length if kind == "words" else 4 * length + 60, "call" in kind, stream, on_event
    )


def together(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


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
            answer = globals()[route](gateway, turns, 6, False, stream, lambda event: event)
            turns += [{"role": "assistant", "content": answer.text}, {"role": "user", "content": "Go on."}]

    def records():
        found = [json.loads(line) for line in gateway.log.read_text().splitlines() if line.startswith("{")]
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
