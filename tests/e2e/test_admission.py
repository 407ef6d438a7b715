"""Limits and backpressure, with a real SDK and a real engine."""

import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from parts import Gateway, eventually

HELLO = {"model": "smol", "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 2}


@pytest.mark.parametrize("stream", [False, True])
def test_llama_cpp_is_kept_full_and_no_queue_grows_inside_it(folder, engines, stream):
    engine = engines[0]
    with Gateway(folder, {"pools": {"smol": {"backends": engine.url}}}) as gateway, ThreadPoolExecutor(12) as callers:
        client = gateway.ready().openai()

        def pool():
            return gateway.status()["pools"]["smol"]

        def ask(number):
            request = {"model": "smol", "prompt": f"Weir {number} is", "max_tokens": 20 + number, "stream": stream}
            reply = client.completions.create(**request, extra_body={"ignore_eos": True})
            return (list(reply)[-1] if stream else reply).choices[0].finish_reason

        answers = [callers.submit(ask, number) for number in range(12)]
        eventually(lambda: pool()["queued"] > 0)
        samples = []
        while (sample := engine.metrics()) and pool()["queued"] > 0:
            samples.append(sample)
            time.sleep(0.02)

        assert [answer.result() for answer in answers] == ["length"] * 12
        assert len(samples) >= 5
        assert max(sample["requests_deferred"] for sample in samples) == 0
        assert sum(sample["requests_processing"] == 2 for sample in samples) >= 0.75 * len(samples)


def test_the_sdks_own_retry_succeeds_after_a_429(folder, engines):
    tenant = {"api_keys": "sk-canal", "limits": {"requests": {"rate": "20/min", "burst": 1}}}
    with Gateway(folder, {"pools": {"smol": {"backends": engines[0].url}}, "tenants": {"canal": tenant}}) as gateway:
        client = gateway.ready().openai(api_key="sk-canal")
        client.models.list()
        with pytest.raises(openai.RateLimitError) as refusal:
            client.chat.completions.create(**HELLO)
        assert refusal.value.code == "rate_limited"

        reply = client.with_options(max_retries=2).chat.completions.with_raw_response.create(**HELLO)
        assert (reply.retries_taken, reply.parse().usage.completion_tokens) == (1, 2)

        with pytest.raises(openai.AuthenticationError):
            gateway.openai().chat.completions.create(**HELLO)
        with pytest.raises(anthropic.AuthenticationError):
            gateway.anthropic().messages.create(**HELLO)
