"""A request's trace, read back from Jaeger."""

import os
import subprocess

import pytest
from parts import eventually

PHASES = {"receive", "admit", "queue", "connect", "engine_queue", "prefill", "decode"}


@pytest.mark.parametrize("stream", [False, True])
def test_the_phases_cover_the_request(stream, gateway, jaeger, tmp_path):
    question = f"Explain to a {'child' if stream else 'pilot'} how a boat climbs a hill by means of locks and gates."
    reply = gateway.openai().chat.completions.with_raw_response.create(
        model="smol", messages=[{"role": "user", "content": question}], max_tokens=24, temperature=0, stream=stream
    )
    list(reply.parse())
    trace_id = reply.headers["x-sluicegate-trace-id"]

    def arrived():
        spans = {span["operationName"]: span for span in jaeger.spans(trace_id)}
        return spans if {"chat smol", "attempt", *PHASES - {"connect"}} <= spans.keys() else None

    spans = eventually(arrived)
    root = spans["chat smol"]
    covered = sum(span["duration"] for name, span in spans.items() if name in PHASES)
    assert 0.97 <= covered / root["duration"] <= 1.001
    assert spans["decode"]["references"][0]["spanID"] == spans["attempt"]["spanID"]

    tags = {tag["key"]: tag["value"] for tag in root["tags"]}
    assert tags["gen_ai.provider.name"] == "llama.cpp"
    assert 0 < int(tags["gen_ai.usage.output_tokens"]) <= 24

    if stream and (picture := os.environ.get("SLUICEGATE_TRACE_PICTURE")):
        photograph(f"{jaeger.ui}/trace/{trace_id}", picture, tmp_path)


def photograph(url, picture, profile):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1300,520 --virtual-time-budget=8000"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    command = ["chromium", *flags.split(), f"--user-data-dir={profile}", f"--screenshot={picture}", url]
    subprocess.run(command, check=True, capture_output=True, timeout=90)
