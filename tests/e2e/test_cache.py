"""The caches, with real engines, the SDKs' accumulators and the real embedding model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from parts import PARTS, Gateway, eventually, get

HUB = {"HF_HOME": str(PARTS / "hub")}


def chat(question, **more):
    messages = [{"role": "user", "content": question}]
    return {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 16} | more


def accumulated(stream):
    # get_final_completion() raises for any answer that reached max_tokens.
    return stream.until_done().current_completion_snapshot


@pytest.fixture(scope="module")
def cached(folder, engines):
    cache = {"exact": {}, "semantic": {"mode": "serve", "timeout": "5s"}}
    with Gateway(folder, {"pools": {"smol": {"backends": engines[0].url}}, "cache": cache}, HUB) as gateway:
        eventually(lambda: gateway.status()["cache"]["semantic"]["state"] != "loading", 300)
        assert gateway.status()["cache"]["semantic"]["problem"] is None
        yield gateway.ready()


def test_fifty_streams_cost_one_generation(cached, engines):
    client, together = cached.openai(), threading.Barrier(50)
    before = engines[0].metrics()["tokens_predicted_total"]

    def ask(_):
        together.wait()
        request = chat("Tell a long story about a canal.", max_tokens=64, stream_options={"include_usage": True})
        with client.chat.completions.stream(**request) as stream:
            return accumulated(stream)

    with ThreadPoolExecutor(50) as callers:
        answers = list(callers.map(ask, range(50)))
    assert all(answer == answers[0] for answer in answers) and answers[0].choices[0].message.content
    assert engines[0].metrics()["tokens_predicted_total"] - before == answers[0].usage.completion_tokens
    assert cached.status()["cache"]["requests"]["collapsed"] > 0


def said(completion):
    choice = completion.choices[0]
    return completion.id, choice.message.role, choice.message.content, choice.finish_reason, completion.usage


@pytest.mark.parametrize("first", ["stream", "plain"])
def test_the_accumulators_read_a_replay_as_they_read_the_original(cached, first):
    openai, anthropic, question = cached.openai(), cached.anthropic(), f"Say yes to a {first} boat."
    response = {"model": "smol", "input": question, "temperature": 0, "max_output_tokens": 16}
    message = {"model": "smol", "messages": chat(question)["messages"], "max_tokens": 16}
    message["extra_body"] = {"temperature": 0}

    def ask(form):
        if form == "plain":
            answers = openai.chat.completions.create(**chat(question)), anthropic.messages.create(**message)
            return said(answers[0]), answers[1].id, answers[1].content[0].text, openai.responses.create(**response).id
        with (
            openai.chat.completions.stream(**chat(question), stream_options={"include_usage": True}) as chunks,
            anthropic.messages.stream(**message) as events,
        ):
            answers = accumulated(chunks), events.get_final_message()
        if first == "plain":
            with openai.responses.stream(**response) as parts:
                final = parts.get_final_response()
        else:
            final = list(openai.responses.create(**response, stream=True))[-1].response
        return said(answers[0]), answers[1].id, answers[1].content[0].text, final.id

    assert ask(first) == ask("stream") == ask("plain")


def test_the_real_model_serves_rewordings_and_not_look_alikes(cached):
    def status(question):
        return cached.openai().chat.completions.with_raw_response.create(**chat(question)).headers["cache-status"]

    assert status("How do I change my shipping address?") == "sluicegate; fwd=miss"
    for rewording in ("Hi, how can I change my shipping adress?", "how to alter my delivery address"):
        assert status(rewording) == "sluicegate; hit; detail=semantic"
    assert status("How do I change my billing address?") == "sluicegate; fwd=miss"
    assert [status("Kubernetes"), status("kubernetes?")][1] == "sluicegate; hit; detail=semantic"
    assert "sluicegate_semantic_ready 1" in get(f"{cached.admin}/metrics")


def test_a_model_loads_from_the_cache_or_a_folder_with_no_hub(cached, folder, engines):
    snapshot = next((PARTS / "hub/hub").glob("models--Xenova--all-MiniLM-L6-v2/snapshots/*"))
    for model, problem in (("Xenova/all-MiniLM-L6-v2", None), (str(snapshot), None), ("no/such", "HF_HUB_OFFLINE")):
        policy = {"pools": {"smol": {"backends": engines[0].url}}}
        policy["cache"] = {"semantic": {"mode": "shadow", "model": model}}
        with Gateway(folder, policy, HUB | {"HF_HUB_OFFLINE": "1"}) as gateway:
            state = gateway.ready().status()["cache"]["semantic"]
            assert problem in state["problem"] if problem else state["state"] == "ready"
