"""The official SDKs get through the gateway what they get from llama.cpp itself."""

import anthropic
import openai
import pytest
from parts import eventually

QUESTION = [{"role": "user", "content": "What does a lock on a canal do?"}]
SAMPLING = {"model": "smol", "extra_body": {"temperature": 0}}


def chat(server):
    reply = server.openai().chat.completions.create(messages=QUESTION, max_tokens=16, **SAMPLING)
    return reply.choices[0].message.content


def chat_stream(server):
    chunks = server.openai().chat.completions.create(messages=QUESTION, max_tokens=16, stream=True, **SAMPLING)
    # This fails on a usage chunk that was not asked for, as callers' code does.
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def completion(server):
    return server.openai().completions.create(prompt="A canal lock", max_tokens=16, **SAMPLING).choices[0].text


def completion_stream(server):
    chunks = server.openai().completions.create(prompt="A canal lock", max_tokens=16, stream=True, **SAMPLING)
    return "".join(chunk.choices[0].text for chunk in chunks)


def response(server):
    return server.openai().responses.create(input=QUESTION, max_output_tokens=16, **SAMPLING).output_text


def response_stream(server):
    events = server.openai().responses.create(input=QUESTION, max_output_tokens=16, stream=True, **SAMPLING)
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def message(server):
    return server.anthropic().messages.create(messages=QUESTION, max_tokens=16, **SAMPLING).content[0].text


def message_stream(server):
    with server.anthropic().messages.stream(messages=QUESTION, max_tokens=16, **SAMPLING) as stream:
        return stream.get_final_text()


@pytest.mark.parametrize(
    "ask", [chat, chat_stream, completion, completion_stream, response, response_stream, message, message_stream]
)
def test_the_text_is_the_same_as_direct(ask, gateway, engines):
    direct = ask(engines[0])
    assert len(direct) > 20
    assert ask(gateway) == direct


@pytest.mark.parametrize("topic", ["weirs", "barges", "towpaths", "aqueducts"])
def test_a_second_turn_finds_its_prefix_on_the_same_engine(topic, gateway):
    create = gateway.openai().chat.completions.with_raw_response.create
    turns = [{"role": "user", "content": f"Tell me about {topic}, and why a canal needs them."}]
    first = create(messages=turns, max_tokens=8, **SAMPLING)
    turns += [{"role": "assistant", "content": first.parse().choices[0].message.content}]
    second = create(messages=[*turns, {"role": "user", "content": "Go on."}], max_tokens=8, **SAMPLING)

    assert second.headers["x-sluicegate-backend"] == first.headers["x-sluicegate-backend"]
    # More than the chat template's preamble, which every engine has cached.
    assert second.parse().usage.prompt_tokens_details.cached_tokens >= first.parse().usage.prompt_tokens


def test_engines_are_detected_and_their_models_listed(gateway):
    assert {model.id: model.owned_by for model in gateway.openai().models.list()} == {
        "smol": "llamacpp",
        "default": "llamacpp",
    }
    assert [backend["engine"] for backend in gateway.status()["pools"]["smol"]["backends"]] == ["llama.cpp"] * 2


def test_errors_raise_the_sdks_own_exceptions(gateway):
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size"):
        gateway.openai().completions.create(model="smol", prompt="lock " * 5000, stream=True)
    with pytest.raises(anthropic.BadRequestError, match="trust_callers"):
        gateway.anthropic().messages.create(
            model="smol", messages=QUESTION, max_tokens=1, extra_body={"kv_transfer_params": {}}
        )


def test_leaving_stops_the_engine(gateway, engines):
    endless = {"model": "smol", "prompt": "A", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    with gateway.openai().completions.create(stream=True, **endless) as stream:
        next(stream)
        assert sum(engine.metrics()["requests_processing"] for engine in engines) == 1
    eventually(lambda: sum(engine.metrics()["requests_processing"] for engine in engines) == 0, seconds=10)
    assert gateway.status()["in_flight"] == 0
