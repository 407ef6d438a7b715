"""Every feature at once, under mixed traffic and faults, for `SOAK_SECONDS`."""

import asyncio
import itertools
import json
import os
import ssl
import statistics
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import vitals
from issuer import Issuer
from jobs import run_jobs
from mix import Mix
from outcomes import STATUS_OF
from parts import PARTS, Authority, Engine, Gateway, eventually, get
from upsets import Upsets

# Memory is judged from the middle on, and stops growing only once the page's history is full.
SECONDS = float(os.environ.get("SOAK_SECONDS", 1620))
RATE = 25
# The page's history grows for 15 minutes: 72 bytes a request, and a few waterfalls every 5 s for each tenant.
HISTORY_SECONDS, HISTORY_MIB_PER_SECOND = 900, 8 / 1024
NOISE_MIB = 2
ALLOWED = {"ok", "hung up", "error event", "engine's 500", "engine's 503", *STATUS_OF}
# Each must have been counted, or the soak did not use that feature.
EXERCISED = [
    *(f'purpose="{it}"' for it in ("retry", "resume", "hedge", "fallback")),
    *(f'cache_requests_total{{result="{it}"' for it in ("hit", "semantic_hit", "collapsed")),
    *(f'outcome="{it}"' for it in ("rate_limited", "token_limited", "too_many_concurrent", "client_gone")),
    *(f'reason="{it}"' for it in ("prefix", "session", "probe")),
    *(f'policy_reloads_total{{result="{it}"' for it in ("ok", "failed")),
    *("idempotent_replays_total", "store_failures_total", "slo_requests_total", "semantic_audits_total"),
    *('outcome="cost_limited"', "cost_total", 'pool="hosted"', 'rank="1"', 'handoffs_total{pool="split"'),
    *('jobs_total{kind="batch"', 'jobs_total{kind="response"', 'webhook_attempts_total{result="delivered"'),
]


def everything(upsets, issuer, collector, cert, key):
    pool = {
        "models": "simulated",
        "backends": [engine.url for engine in upsets.engines],
        "warmup": {"ramp": "2s", "prefixes": 4},
        "timeouts": {"first_token": "2s", "idle": "2s", "total": "5s"},
        "health": {"interval": "500ms", "timeout": "1s"},
        "breaker": {"failures": 2, "cooldown": "500ms"},
        "retry": {"hedge_after": "300ms"},
        "fallback": [
            {"pool": "hosted", "model": "big", "priorities": "interactive"},
            {"pool": "spare", "model": "small"},
        ],
    }
    spare, decoder, hosted = (upsets.engine([]).url for _ in range(3))
    split = {"models": "split", "backends": decoder, "prefill": {"backends": upsets.prefill.url, "min_tokens": 100}}
    arms = [{"model": "simulated", "weight": 9}, {"model": "small", "weight": 1}]
    budgets = {"requests": "200/s", "tokens": "5M/s", "concurrent": 100}
    thrifty = {"requests": {"rate": "3/s", "burst": 3}, "tokens": "4k/s", "concurrent": 2}
    return {
        "server": {
            "workers": 2,
            "max_body": "3MiB",
            "tls": {"cert": cert, "key": key},
            "data_dir": "data",
            "keep_alive": "1s",
            "cors": {"origins": "*"},
        },
        "pools": {
            "main": pool,
            "spare": {"models": "small", "backends": spare},
            "split": split | {"timeouts": pool["timeouts"]},
            "hosted": {"models": "big", "provider": {"url": f"{hosted}/v1"}},
        },
        "routes": [{"model": "auto", "when": {"max_input_tokens": 100}, "to": "small"}, {"model": "auto", "to": arms}],
        "prices": {"*": {"input": 1, "cached_input": 0.1, "output": 4}},
        "jwt": issuer.policy,
        "batches": {"retention": "1m"},
        "aliases": {"default": "simulated"},
        "limits": budgets | {"concurrent": 200},
        "identity": {"max_tenants": 100},
        "tenants": {
            "chat": {"api_keys": "chat", "priority": "interactive", "limits": budgets},
            "batch": {
                "api_keys": "batch",
                "priority": "batch",
                "limits": budgets,
                "webhook": {"url": collector, "secret": "soak"},
            },
            "pods": {"subjects": "pod-*", "limits": budgets | {"tokens": ["5M/s", "4B/day"], "reserve": "expected"}},
            "poor": {"api_keys": "poor", "limits": {"cost": "0.5/hour"}},
            "thrifty": {"api_keys": "thrifty", "limits": thrifty},
            "default": {"limits": budgets},
        },
        "slo": {"ttft": "1s", "itl": "50ms", "total": "3s"},
        "idempotency": {"max_size": "1MiB", "linger": "1s"},
        "cache": {"exact": {"max_size": "1MiB"}, "semantic": {"mode": "serve", "audit": "20%"}},
        "store": {"url": f"redis://{upsets.store.address}"},
        "telemetry": {"otlp_endpoint": collector, "access_log": True, "record": {"path": "traffic.jsonl"}},
    }


def reload(gateway, policy, stop):
    """In turn: a backend fewer and another budget, a mistake, and the first policy."""
    main = policy["pools"]["main"]
    pools = policy["pools"] | {"main": main | {"backends": main["backends"][1:]}}
    other = policy | {"pools": pools, "limits": {"concurrent": 150}}
    for version in itertools.cycle([other, {"pools": "a mistake"}, policy, policy, policy, policy]):
        is_last = stop.wait(3)
        gateway.file.with_suffix(".new").write_text(json.dumps(policy if is_last else version))
        gateway.file.with_suffix(".new").replace(gateway.file)
        if is_last:
            return


def watch(gateway, stop):
    """Polls as an open page and Prometheus would, and returns the heap's size in each second."""
    sizes = []
    while not stop.wait(1):
        json.loads(get(f"{gateway.admin}/page/live?window=900"))
        assert gateway.status()["ready"] and vitals.metrics(gateway)
        sizes.append(vitals.memory(gateway, "RssAnon"))
    return sizes


def test_a_soak(stack, tmp_path, mock):
    upsets, authority = Upsets(stack, tmp_path), Authority(tmp_path, "soak")
    reference = stack.enter_context(Engine(tmp_path, "--prefill-rate", "inf", "--decode-rate", "inf"))
    issuer = Issuer(tmp_path)
    policy = everything(upsets, issuer, mock, *authority.issue("gateway", "IP:127.0.0.1"))
    gateway = stack.enter_context(Gateway(tmp_path, policy, {"HF_HOME": str(PARTS / "hub")}))
    eventually(lambda: gateway.status()["cache"]["semantic"]["state"] == "ready", 300)
    baseline = vitals.resting_descriptors(gateway.ready())
    tls, stop = ssl.create_default_context(cafile=authority.cert), Event()
    mix = Mix(gateway.url, tls, reference.url, [issuer.token(f"pod-{number}") for number in range(20)])
    filling = asyncio.run(mix.fill())
    print(f"\nfilled by {dict(filling)}: {vitals.summary(gateway)}", end="")
    cpu = vitals.cpu_seconds(gateway)

    with ThreadPoolExecutor(4) as threads:
        jobs = [threads.submit(watch, gateway, stop), threads.submit(upsets.run, stop)]
        jobs.append(threads.submit(reload, gateway, policy, stop))
        jobs.append(threads.submit(run_jobs, gateway, tls, reference, stop))
        try:
            asyncio.run(mix.run(SECONDS, RATE))
        finally:
            stop.set()
    sizes, *_, job_outcomes = [job.result() for job in jobs]

    fifths = [statistics.median(sizes[it * len(sizes) // 5 : (it + 1) * len(sizes) // 5]) for it in range(5)]
    history_seconds = max(0, min(0.9 * SECONDS, HISTORY_SECONDS) - 0.5 * SECONDS)
    growth, allowance = fifths[4] - fifths[2], NOISE_MIB + HISTORY_MIB_PER_SECOND * history_seconds
    left, metrics = vitals.leftovers(gateway, baseline), vitals.metrics(gateway)
    counted = {it: sum(value for name, value in metrics.items() if it in name) for it in EXERCISED}
    print(f"\n{mix.outcomes.total()} requests: {dict(mix.outcomes.most_common())}\n{dict(upsets.done)}\n{counted}")
    print(dict(job_outcomes))
    print(f"the heap in each fifth: {', '.join(f'{it:.1f}' for it in fifths)} MiB")
    print(f"it grew by {growth:.1f} MiB from the third to the last, of {allowance:.1f} allowed")
    print(f"{vitals.summary(gateway)} from {baseline}; {(vitals.cpu_seconds(gateway) - cpu) / SECONDS:.0%} of a core")

    assert not (filling + mix.outcomes).keys() - ALLOWED
    assert mix.outcomes["ok"] > mix.outcomes.total() / 2
    assert not left, left
    assert job_outcomes["right lines"] and job_outcomes["response incomplete"]
    assert upsets.store.ask("keys", "*:concurrent:*") == ""
    assert not [name for name, count in counted.items() if not count]
    assert not any(value for name, value in metrics.items() if "internal_error" in name or "telemetry_dropped" in name)
    assert "panicked" not in gateway.log.read_text()
    assert growth < allowance
