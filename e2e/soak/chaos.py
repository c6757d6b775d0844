"""Kills the server's processes and fills its disk."""

import collections
import contextlib
import os
import random
import shutil
import signal
import threading
import time

from harness import MIB, Server

# How long after a fault a call may still fail because of it.
AFTERMATH = 4


class Chaos:
    def __init__(self, server: Server, rng: random.Random) -> None:
        self.server, self.rng = server, rng
        self.counts: collections.Counter[str] = collections.Counter()
        # When calls, and when VMs, were last put at risk. Infinite during a fault.
        self.disturbed = self.lethal = 0.0
        # No fault begins while this is held.
        self.truce = threading.RLock()

    def excuses_error(self, began: float) -> bool:
        return self.disturbed + AFTERMATH > began

    def excuses_loss(self, last_seen: float) -> bool:
        return self.lethal + AFTERMATH > last_seen

    def run(self, stop: threading.Event, interval: float) -> None:
        faults: list[str] = []
        while not stop.wait(self.rng.uniform(0.3, 1.7) * interval):
            faults = faults or self.rng.sample(["admin", "admin", "images", "vmm", "vmm", "store", "disk"], 7)
            fault = faults.pop()
            with self.truce:
                lethal, self.disturbed = self.lethal, float("inf")
            if fault in ("vmm", "store"):
                self.lethal = self.disturbed
            self.strike(fault)
            self.server.await_services()
            self.counts[fault] += 1
            self.disturbed = time.monotonic()
            self.lethal = self.disturbed if self.lethal != lethal else lethal

    def strike(self, fault: str) -> None:
        if fault == "disk":
            filler = self.server.data_dir / "filler"
            with filler.open("wb") as file:
                leave = self.rng.choice([0, 8, 24, 200]) * MIB
                while (room := shutil.disk_usage(filler).free - leave) > 0:
                    with contextlib.suppress(OSError):  # others are writing too
                        os.posix_fallocate(file.fileno(), filler.stat().st_size, min(room, 64 * MIB))
            time.sleep(self.rng.uniform(2, 8))
            filler.unlink()
        elif pids := self.server.vmms() if fault == "vmm" else [self.server.pid_of(fault)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.rng.choice(pids), signal.SIGKILL)
            time.sleep(0.2)
