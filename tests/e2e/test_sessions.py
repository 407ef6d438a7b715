"""Session admission on a real vLLM whose KV cache holds about half of the conversations."""

import json
import re
import subprocess
from dataclasses import dataclass

import pytest
from parts import SLUICEGATE, Engine, Gateway, eventually, get
from real_engines import RealEngine

KV_TOKENS = 65536
SECONDS = 30
TRAFFIC = "--workload agents --context-tokens 3000 --system-tokens 300 --tool-tokens 30 --output-tokens 8 --turns 16"


@dataclass
class Run:
    turns: float
    ttft: float
    hit_rate: float


def counters(engine):
    text = get(f"{engine.url}/metrics")
    return [
        float(re.search(rf"^vllm:prefix_cache_{name}_total\S* (\S+)", text, re.M)[1]) for name in ("hits", "queries")
    ]


def run(server, engine, sessions, seed, seconds=SECONDS):
    """The hit rate is by the engine's own counters."""
    before = counters(engine)
    flags = f"{TRAFFIC} --model smol --sessions {sessions} --duration {seconds}s --seed {seed} --format json"
    output = subprocess.run([SLUICEGATE, "bench", server.url, *flags.split()], capture_output=True, check=True)
    level = json.loads(output.stdout)["levels"][0]
    assert level["errors"] == 0, level
    hits, queries = (now - then for now, then in zip(counters(engine), before, strict=True))
    result = Run(level["turns_per_min"], level["ttft_ms"]["p50"] / 1e3, hits / queries)
    print(type(server).__name__, sessions, result)
    return result


@pytest.fixture(scope="module")
def vllm(folder):
    with RealEngine(folder, "vllm") as engine:
        yield engine.ready()


@pytest.fixture(scope="module")
def thrashing(folder, vllm):
    with Gateway(folder, {"pools": {"smol": {"backends": [vllm.url], "sessions": "off"}}}) as gateway:
        return run(gateway.ready(), vllm, 36, seed=1)


def test_more_turns_finish_with_admission_and_the_engine_counts_more_hits(folder, vllm, thrashing):
    with Gateway(folder, {"pools": {"smol": {"backends": [vllm.url]}}}) as gateway:
        gateway.ready()
        eventually(lambda: gateway.status()["pools"]["smol"]["backends"][0]["kv_capacity_tokens"] == KV_TOKENS)
        admitted = run(gateway, vllm, 36, seed=2)
    assert admitted.turns > 1.3 * thrashing.turns
    assert admitted.hit_rate > thrashing.hit_rate + 0.25


def test_the_simulated_engine_thrashes_as_vllm_does(folder, thrashing):
    flags = f"--cache-tokens {KV_TOKENS} --block-tokens 64 --seats 256 --step-tokens 2048"
    with (
        Engine(folder, *flags.split()) as engine,
        Gateway(folder, {"pools": {"smol": {"backends": [engine.url], "sessions": "off"}}}) as gateway,
    ):
        simulated = run(gateway.ready(), engine, 36, seed=1)
    assert simulated.hit_rate == pytest.approx(thrashing.hit_rate, abs=0.1)
