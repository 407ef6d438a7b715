"""One of two engines is killed."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from parts import Gateway, Llama, eventually


@pytest.fixture
def doomed(folder):
    with Llama(folder) as engine:
        yield engine.ready()


def test_no_request_is_lost_with_one_engine_down(folder, engines, doomed):
    pool = {"backends": [doomed.url, engines[0].url], "routing": "round_robin", "concurrency": 2}
    with Gateway(folder, {"pools": {"smol": pool}}) as gateway, ThreadPoolExecutor(4) as callers:
        client = gateway.ready().openai()

        def ask(number, stream=False):
            request = {"model": "smol", "prompt": f"Lock number {number} is", "max_tokens": 12, "stream": stream}
            reply = client.completions.create(**request, extra_body={"ignore_eos": True})
            return list(reply)[-1].choices[0].finish_reason if stream else reply.choices[0].finish_reason

        during = [callers.submit(ask, number) for number in range(8)]
        eventually(lambda: doomed.metrics()["requests_processing"] > 0)
        doomed.kill()
        after = [callers.submit(ask, number, stream=True) for number in range(8)]

        assert [future.result() for future in during + after] == ["length"] * 16
        backend = gateway.status()["pools"]["smol"]["backends"][0]
        assert backend["failures"] > 0
        eventually(lambda: gateway.status()["pools"]["smol"]["backends"][0]["health"] == "down")


@pytest.mark.parametrize("route", ["chat", "completions", "messages"])
def test_killing_the_engine_that_is_answering_changes_nothing(folder, engines, doomed, route):
    messages = [{"role": "user", "content": "Tell a long story about a canal."}]
    request = {"model": "smol", "max_tokens": 60, "extra_body": {"temperature": 0}}

    def answer(server, midway=lambda: None):
        if route == "messages":
            with server.anthropic().messages.stream(messages=messages, **request) as stream:
                for count, _ in enumerate(stream.text_stream):
                    if count == 10:
                        midway()
                final = stream.get_final_message()
            return [block.text for block in final.content], final.stop_reason, final.usage.output_tokens
        client, options = server.openai(), request | {"stream": True, "stream_options": {"include_usage": True}}
        if route == "chat":
            stream = client.chat.completions.create(messages=messages, **options)
        else:
            stream = client.completions.create(prompt="The history of canals begins", **options)
        chunks = []
        for chunk in stream:
            chunks.append(chunk)
            if len(chunks) == 10:
                midway()
        choices = [choice for chunk in chunks for choice in chunk.choices]
        text = "".join((choice.delta.content or "") if route == "chat" else choice.text for choice in choices)
        roles = sum(choice.delta.role is not None for choice in choices) if route == "chat" else 0
        usage = chunks[-1].usage
        return text, roles, len({chunk.id for chunk in chunks}), usage.prompt_tokens, usage.completion_tokens

    pool = {"backends": [doomed.url, engines[0].url], "routing": "round_robin"}
    with Gateway(folder, {"pools": {"smol": pool}}) as gateway:
        assert answer(gateway.ready(), doomed.kill) == answer(engines[0])
        assert [backend["attempts"] for backend in gateway.status()["pools"]["smol"]["backends"]] == [1, 1]


def test_a_stream_that_is_cut_raises_in_both_sdks(folder, doomed):
    request = {"model": "smol", "messages": [{"role": "user", "content": "Tell a long story."}], "max_tokens": 500}
    with Gateway(folder, {"pools": {"smol": {"backends": doomed.url, "retry": {"resume": False}}}}) as gateway:
        chunks = gateway.ready().openai().chat.completions.create(stream=True, **request)
        events = gateway.anthropic().messages.create(stream=True, **request)
        doomed.kill()
        with pytest.raises(openai.APIError, match="connection to the engine broke"):
            list(chunks)
        with pytest.raises(anthropic.APIError, match="connection to the engine broke"):
            list(events)
