"""What a gateway holds, by the kernel's account and by its own."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parts import Gateway, Program, get

GAUGES = ("requests_in_flight", "queue_depth", "buffered_bytes", "backend_in_flight")
COUNTS = ("in_flight", "queued", "queued_by_priority", "buffered_bytes", "awaiting_first_token", "running")


def memory(program: Program, kind: str = "VmRSS") -> float:
    """In MiB. `VmHWM` is the peak, and `RssAnon` leaves out the program's own code. A dead one has 0."""
    lines = Path(f"/proc/{program.process.pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:")) / 1024


def descriptors(program: Program) -> int:
    return len(os.listdir(f"/proc/{program.process.pid}/fd"))


def cpu_seconds(program: Program) -> float:
    fields = Path(f"/proc/{program.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def summary(program: Program) -> str:
    return f"RSS {memory(program):.0f} MiB, peak {memory(program, 'VmHWM'):.0f} MiB, {descriptors(program)} descriptors"


def metrics(gateway: Gateway) -> dict[str, float]:
    lines = (line.rpartition(" ") for line in get(f"{gateway.admin}/metrics").splitlines() if line[0] != "#")
    return {name.removeprefix("sluicegate_"): float(value) for name, _, value in lines}


def resting_descriptors(gateway: Gateway) -> int:
    """The fewest over a moment, since health checks come and go."""
    return min(time.sleep(0.02) or descriptors(gateway) for _ in range(10))


def leftovers(gateway: Gateway, baseline: int, seconds: float = 20) -> dict[str, float]:
    """The counts that do not return to zero, and the descriptors beyond `baseline`."""
    deadline = time.monotonic() + seconds
    while True:
        gauges = {name: value for name, value in metrics(gateway).items() if name.split("{")[0] in GAUGES}
        assert {name.split("{")[0] for name in gauges} == set(GAUGES)
        counts = {path: value for path, value in _leaves(gateway.status()) if set(path.split(".")) & set(COUNTS)}
        counts["descriptors"] = max(0, resting_descriptors(gateway) - baseline)
        left = {name: value for name, value in (gauges | counts).items() if value}
        if not left or time.monotonic() > deadline:
            return left


def _leaves(value: Any, path: str = "status") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, f"{path}.{name}")
    else:
        yield path, value
