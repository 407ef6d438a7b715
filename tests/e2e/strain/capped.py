"""A gateway in 256 MiB, and what must be true of it after any flood."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import vitals
from cgroup import MemoryCap
from dialects import ask
from outcomes import call
from parts import Gateway

MEBIBYTES = 256
CONCURRENT = 256


def policy(backend: str) -> dict[str, Any]:
    """The limits that are meant to fit, with the features that hold something for each request."""
    pool = {"backends": backend, "concurrency": CONCURRENT, "queue": {"max_bytes": "32MiB"}}
    return {
        "server": {
            "workers": 2,
            "max_body": "8MiB",
            "max_buffered": "48MiB",
            "max_connections": 512,
            "data_dir": "data",
        },
        "limits": {"concurrent": CONCURRENT, "cost": "1000000/month"},
        "prices": {"*": {"input": 1, "output": 4}},
        "routes": {"model": "auto", "to": "simulated"},
        "batches": {"max_size": "256MiB"},
        "slo": {"total": "1m"},
        "telemetry": {"record": {"path": "traffic.jsonl", "max_size": "16MiB"}},
        "idempotency": {"max_size": "16MiB", "linger": "1s"},
        "cache": {"exact": {"max_size": "16MiB"}},
        "pools": {"p": pool | {"timeouts": {"idle": "3s"}}},
    }


class Capped:
    def __init__(self, stack: ExitStack, folder: Path, backend: str, open_files: int = 0, **sections: Any) -> None:
        self.cap = stack.enter_context(MemoryCap(MEBIBYTES))
        under = self.cap.launcher + (["prlimit", f"--nofile={open_files}"] if open_files else [])
        self.gateway = stack.enter_context(Gateway(folder, policy(backend) | sections, under=under)).ready()
        self.url = self.gateway.url
        self.baseline = vitals.resting_descriptors(self.gateway)

    def endures(self, flood: Coroutine[Any, Any, Counter[str]], expected: set[str], allowed: set[str]) -> None:
        """Each of the `expected` outcomes must occur, and no other unless it is `allowed`."""
        outcomes = asyncio.run(flood)
        print(f"\n{dict(outcomes)}\n{vitals.summary(self.gateway)}; the cgroup's peak was {self.cap.peak():.0f} MiB")
        assert not self.cap.kills(), "the gateway ran out of memory, and was killed"
        assert expected <= outcomes.keys() <= expected | allowed, dict(outcomes)
        left = vitals.leftovers(self.gateway, self.baseline)
        assert not left, left
        assert asyncio.run(self.serves_a_good_caller()) == "ok"

    async def serves_a_good_caller(self) -> str:
        return await call(self.url, ask("word " * 20_000, stream=True, headers={"x-api-key": "good"}))
