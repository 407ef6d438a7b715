"""The soak's batches and background responses."""

import itertools
import json
import ssl
import time
from collections import Counter
from contextlib import suppress
from threading import Event

import openai
from batch_run import CHAT, line, question
from parts import Engine, Gateway, eventually

LINES = 12
ENDED = ("completed", "failed", "cancelled", "incomplete")


def run_jobs(gateway: Gateway, tls: ssl.SSLContext, reference: Engine, stop: Event) -> Counter[str]:
    """Each line must have one result, and an answer must equal that of `reference`. Every fourth batch is cancelled."""
    http = openai.DefaultHttpxClient(verify=tls)
    client = gateway.openai(base_url=f"{gateway.url.replace('http:', 'https:')}/v1", api_key="batch", http_client=http)
    client, right, outcomes = client.with_options(max_retries=8), reference.openai(), Counter[str]()

    def ended(retrieve, job):
        eventually(lambda: time.sleep(0.3) or retrieve(job.id).status in ENDED, 120)
        return retrieve(job.id)

    with client:
        for round_ in itertools.takewhile(lambda _: not stop.wait(2), itertools.count()):
            bodies = [question(round_ * LINES + number, 2000) for number in range(LINES)]
            content = "".join(line(number, body) for number, body in enumerate(bodies)).encode()
            file = client.files.create(file=("soak.jsonl", content), purpose="batch")
            batch = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
            asked = {"model": "simulated", "input": f"round {round_}", "max_output_tokens": 16}
            response = client.responses.create(**asked, background=True)
            if round_ % 4 == 3:
                # It may have ended already.
                with suppress(openai.ConflictError, openai.BadRequestError):
                    client.batches.cancel(batch.id)
            batch, response = ended(client.batches.retrieve, batch), ended(client.responses.retrieve, response)
            outcomes.update([f"batch {batch.status}", f"response {response.status}"])
            assert response.status == "failed" or response.output_text == right.responses.create(**asked).output_text

            texts = (client.files.content(it).text for it in (batch.output_file_id, batch.error_file_id) if it)
            results = [json.loads(row) for text in texts for row in text.splitlines()]
            assert sorted(int(it["custom_id"]) for it in results) == list(range(batch.request_counts.total))
            for result in (it for it in results if it["response"] and it["response"]["status_code"] == 200):
                expected = right.chat.completions.create(**bodies[int(result["custom_id"])]).choices[0].message.content
                assert result["response"]["body"]["choices"][0]["message"]["content"] == expected
                outcomes["right lines"] += 1
    return outcomes
