"""Budgets in money and usage totals: in a real Valkey, and in a data folder on a disk that fills."""

import json
import signal
import threading
import time
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import pytest
from parts import SLUICEGATE, Engine, Gateway, Llama, Valkey, eventually, get, run
from test_store import ask, together

PRICE = {"input": "1234.567891", "cached_input": "0.000007", "output": "7654.321"}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def policy(engines, limits=None, **sections):
    pool = {"backends": [engine.url for engine in engines]}
    tenants = {"t": {"limits": limits or {}}}
    return {"pools": {"p": pool}, "prices": {"*": PRICE}, "identity": {}, "tenants": tenants} | sections


def chat(gateway, **more):
    return ask(gateway, headers={"x-tenant": "t"}, **more)


def total(gateway):
    report = run(SLUICEGATE, "usage", "--admin", gateway.admin, "--from", "2020-01", "--format", "json")
    return json.loads(report, parse_float=Decimal)["total"]


def priced(prompt, cached, output):
    counts = {"input": prompt - cached, "cached_input": cached, "output": output}
    return sum(Decimal(PRICE[kind]) * count for kind, count in counts.items()) / 10**6


def counted(engine):
    """The prompt's tokens, the cached ones among them, and the output, by the engine's own counters."""
    lines = [line for line in get(f"{engine.url}/metrics").splitlines() if not line.startswith("#")]
    names = ("vllm:prompt_tokens_total", "vllm:prefix_cache_hits_total", "vllm:generation_tokens_total")
    return [sum(int(float(line.split()[-1])) for line in lines if line.startswith(name)) for name in names]


def test_a_fleet_keeps_to_one_budget_and_counts_what_the_engines_count(stack, tmp_path):
    valkey = stack.enter_context(Valkey(tmp_path))
    engines = [stack.enter_context(Engine(tmp_path, "--decode-rate", "200")) for _ in range(2)]
    store = {"url": f"redis://{valkey.address}", "timeout": "2s"}

    def start():
        return stack.enter_context(Gateway(tmp_path, policy(engines, {"cost": "60/month"}, store=store))).ready()

    gateways = [start() for _ in range(3)]
    question = "word" * 100

    def call(gateway, times):
        return [chat(gateway, question=question, max_tokens=20) for _ in range(times)]

    together(lambda gateway: call(gateway, 10), gateways * 2)
    # A crash loses at most a second.
    time.sleep(1)
    gateways[0].kill()
    gateways[0] = start()
    of_the_dead = counted(engines[0])
    engines[0].kill()

    answers = [answer for calls in together(lambda gateway: call(gateway, 50), gateways * 4) for answer in calls]
    assert {answer.status == 200 or answer.code for answer in answers} == {True, "cost_limited"}
    eventually(lambda: b"is spent" in chat(gateways[0], question=question, max_tokens=20).body)
    counts = [a + b for a, b in zip(of_the_dead, counted(engines[1]), strict=True)]
    cost, one = priced(*counts), priced(110, 0, 20)
    assert counts[1] > 0 and 60 <= cost <= 60 + one
    for gateway in gateways:
        eventually(lambda gateway=gateway: total(gateway)["cost"] == cost, 10)
        assert [total(gateway)[f"{kind}_tokens"] for kind in ("input", "cached", "output")] == counts
    status = json.loads(get(f"{gateways[0].admin}/status"), parse_float=Decimal)
    assert status["tenants"]["t"]["cost"]["month"]["spent"] == cost
    newcomer = start()
    eventually(lambda: newcomer.status()["tenants"]["t"]["cost"]["month"]["spent"] >= 60, 10)
    assert all(int(valkey.ask("ttl", key)) != -1 for key in valkey.ask("keys", "*").splitlines())


def test_a_dead_gateways_holds_expire_and_a_stream_that_outlives_its_engine_is_charged_once(stack, tmp_path):
    valkey = stack.enter_context(Valkey(tmp_path))
    engines = [stack.enter_context(Engine(tmp_path, "--decode-rate", "50")) for _ in range(2)]
    shared = policy(engines, {"cost": "10/month"}, store={"url": f"redis://{valkey.address}", "timeout": "2s"})
    doomed, survivor = (stack.enter_context(Gateway(tmp_path, shared)).ready() for _ in range(2))
    request = {"model": "simulated", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    held = doomed.openai(default_headers={"x-tenant": "t"}).chat.completions.create(**request, max_tokens=5000)
    # Longer than a lease, which is renewed.
    time.sleep(11)
    assert b"under way" in chat(survivor).body
    doomed.kill()
    held.close()
    eventually(lambda: chat(survivor).status == 200, 20)

    before = total(survivor)["cost"]
    client = survivor.openai(default_headers={"x-tenant": "t"})
    stream = client.chat.completions.create(**request, max_tokens=100, stream_options={"include_usage": True})
    next(engine for engine in engines if engine.url == stream.response.headers["x-sluicegate-backend"]).kill()
    usage = list(stream)[-1].usage
    assert usage.completion_tokens == 100
    eventually(lambda: total(survivor)["cost"] - before == priced(usage.prompt_tokens, 0, 100), 10)


def test_what_is_spent_while_the_store_hangs_is_charged_once(stack, tmp_path):
    valkey, engine = stack.enter_context(Valkey(tmp_path)), stack.enter_context(Engine(tmp_path))
    limits = {"cost": ["900/day", "900/year"], "requests": ["1000/s", "60/day"], "models": {"*": {"cost": "900/month"}}}
    shared = policy([engine], limits, store={"url": f"redis://{valkey.address}"})
    gateway = stack.enter_context(Gateway(tmp_path, shared)).ready()
    threading.Timer(0.3, valkey.process.send_signal, [signal.SIGSTOP]).start()
    for _ in range(40):
        assert chat(gateway).status == 200
        time.sleep(0.05)
    eventually(lambda: gateway.status()["usage"]["problem"], 20)
    valkey.process.send_signal(signal.SIGCONT)
    cost = priced(*counted(engine))
    eventually(lambda: total(gateway)["cost"] == cost)

    def spent():
        periods = valkey.ask("keys", "*:cost:*T00").splitlines()
        return [Decimal(a) + Decimal(b) / 10**12 for a, b in (valkey.ask("get", key).split() for key in periods)]

    eventually(lambda: spent() == [cost] * 3)


def test_a_full_disk_fails_no_request_and_loses_no_usage(stack, tmp_path):
    engine, disk = stack.enter_context(Engine(tmp_path)), tmp_path / "disk"
    disk.mkdir()
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size=256k none {disk} && exec "$@"', "sh"]
    kept = policy([engine], {"cost": "900/month"}, server={"data_dir": str(disk)})
    gateway = stack.enter_context(Gateway(tmp_path, kept, under=mount)).ready()
    inside = Path(f"/proc/{gateway.process.pid}/root{disk}")
    with pytest.raises(OSError, match="No space"):
        (inside / "filler").write_bytes(bytes(1 << 20))
    assert [chat(gateway).status for _ in range(5)] == [200] * 5
    assert "full" in eventually(lambda: gateway.status()["usage"]["problem"])
    assert total(gateway)["requests"] == 5
    (inside / "filler").unlink()
    eventually(lambda: not gateway.status()["usage"]["problem"])
    (tmp_path / "sluicegate.db").write_bytes((inside / "sluicegate.db").read_bytes())
    restored = stack.enter_context(Gateway(tmp_path, kept | {"server": {"data_dir": str(tmp_path)}})).ready()
    assert total(restored) == total(gateway) and total(restored)["cost"] == priced(*counted(engine))
    assert restored.status()["tenants"] == gateway.status()["tenants"]


def test_a_prompt_too_long_for_one_real_engine_is_answered_by_another(stack, tmp_path, engines):
    short = stack.enter_context(Llama(tmp_path, context=512)).ready()
    fallback = {"pool": "long", "model": "smol-long", "causes": "context_length"}
    pools = {
        "short": {"backends": short.url, "models": "smol", "fallback": fallback},
        "long": {"backends": engines[0].url, "models": "smol-long"},
    }
    gateway = stack.enter_context(Gateway(tmp_path, {"pools": pools, "prices": {"*": PRICE}})).ready()
    for words, stream, pool in [(10, False, None), (400, False, "long"), (400, True, "long")]:
        answer = ask(gateway, question="word " * words, model="smol", stream=stream)
        assert (answer.status, answer.headers["x-sluicegate-fallback"]) == (200, pool)
    rows = json.loads(get(f"{gateway.admin}/usage?by=model"))["rows"]
    assert [(row["model"], row["requests"]) for row in rows] == [("smol", 1), ("smol-long", 2)]
