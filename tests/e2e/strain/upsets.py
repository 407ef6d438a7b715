"""The soak's engines and store, and what befalls them."""

import itertools
import signal
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from threading import Event

from parts import Engine, Program, Valkey

FAULTS = [
    ["reset,after=5,every=23", "status=503,every=41,retry-after=100ms", "stall,every=97"],
    ["error,after=3,every=29", "status=500,every=43", "stall,after=4,every=101"],
    ["close,after=6,every=31"],
]
PREFILL_FAULTS = ["status=500,every=13", "reset,every=31"]
OUTAGE_SECONDS, CALM_SECONDS = 3, 2


class Upsets:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self.stack, self.folder, self.done = stack, folder, Counter[str]()
        self.engines = [self.engine(faults) for faults in FAULTS]
        self.store = stack.enter_context(Valkey(folder))
        self.prefill = self.engine(PREFILL_FAULTS)

    def engine(self, faults: list[str], address: str | None = None) -> Engine:
        flags = ["--seats", "32", "--prefill-rate", "5M", "--decode-rate", "100"]
        flags += ["--ranks", "2"] if faults == FAULTS[1] else []
        flags += ["--kv-transfer", "nixl"]
        flags += [f"--fault={fault}" for fault in faults]
        return self.stack.enter_context(Engine(self.folder, *flags, address=address))

    def run(self, stop: Event) -> None:
        """Each upset is mended before the next, and before this returns."""
        upsets = [self.kill_an_engine, self.freeze_the_store, self.freeze_an_engine, self.kill_the_store]
        for upset in itertools.cycle([*upsets, self.kill_all_engines, self.kill_the_prefill_engine]):
            if stop.wait(CALM_SECONDS):
                return
            upset()
            self.done[upset.__name__] += 1

    def kill_an_engine(self) -> None:
        self._restart([self.done["kill_an_engine"] % len(FAULTS)])

    def kill_all_engines(self) -> None:
        self._restart(list(range(len(FAULTS))))

    def kill_the_prefill_engine(self) -> None:
        self.prefill.kill()
        time.sleep(OUTAGE_SECONDS)
        self.prefill = self.engine(PREFILL_FAULTS, self.prefill.url.removeprefix("http://"))

    def freeze_an_engine(self) -> None:
        _freeze(self.engines[self.done["freeze_an_engine"] % len(FAULTS)])

    def freeze_the_store(self) -> None:
        _freeze(self.store)

    def kill_the_store(self) -> None:
        self.store.kill()
        time.sleep(OUTAGE_SECONDS)
        self.store = self.stack.enter_context(Valkey(self.folder, address=self.store.address))

    def _restart(self, places: list[int]) -> None:
        for place in places:
            self.engines[place].kill()
        time.sleep(OUTAGE_SECONDS)
        for place in places:
            self.engines[place] = self.engine(FAULTS[place], self.engines[place].url.removeprefix("http://"))


def _freeze(program: Program) -> None:
    program.process.send_signal(signal.SIGSTOP)
    time.sleep(OUTAGE_SECONDS)
    program.process.send_signal(signal.SIGCONT)
