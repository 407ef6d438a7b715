"""A cap on memory that the kernel enforces, in cgroup v1 or v2."""

import os
from pathlib import Path
from typing import Self

ROOT = Path("/sys/fs/cgroup")


class MemoryCap:
    """A cgroup without swap, which is removed on leaving its `with` block. Only v2 charges it for sockets' buffers."""

    def __init__(self, mebibytes: int) -> None:
        self.is_v1 = (ROOT / "memory").is_dir()
        self.size = mebibytes << 20
        self.folder = self._parent() / f"sluicegate-stress-{os.getpid()}"
        self.launcher = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self.folder / "cgroup.procs")]

    def _parent(self) -> Path:
        """As near to our own cgroup as it may be, so that the limits on that still hold."""
        lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        paths = {name: path.lstrip("/") for _, names, path in lines for name in names.split(",")}
        if self.is_v1:
            own = ROOT / "memory" / paths["memory"]
            # A container may see its own cgroup as the root.
            return own if own.is_dir() else ROOT / "memory"
        for path in (Path(paths[""]), *Path(paths[""]).parents):
            if "memory" in (ROOT / path / "cgroup.subtree_control").read_text().split():
                return ROOT / path
        raise OSError("no cgroup above this one gives its children the memory controller")

    def __enter__(self) -> Self:
        self.folder.mkdir()
        try:
            (self.folder / ("memory.limit_in_bytes" if self.is_v1 else "memory.max")).write_text(str(self.size))
            swap, size = ("memory.memsw.limit_in_bytes", self.size) if self.is_v1 else ("memory.swap.max", 0)
            if (self.folder / swap).exists():
                (self.folder / swap).write_text(str(size))
        except OSError:
            self.folder.rmdir()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.folder.rmdir()

    def kills(self) -> int:
        events = (self.folder / ("memory.oom_control" if self.is_v1 else "memory.events")).read_text()
        return int(dict(line.split() for line in events.splitlines())["oom_kill"])

    def peak(self) -> float:
        """In MiB, with the kernel's own objects and cached files. Before Linux 5.19, v2 does not know it."""
        file = self.folder / ("memory.max_usage_in_bytes" if self.is_v1 else "memory.peak")
        return int(file.read_text()) / 2**20 if file.exists() else float("nan")
