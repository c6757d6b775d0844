"""Runs a random mix of all operations against a model, while processes are killed and the disk is filled.

usage: python -m soak MINUTES [SEED]    (make soak does this, beside a server on a small disk of its own)

The seed fixes each client's choices and the order of the faults, though not their timing.
"""

import os
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

from harness import MIB, Server
from images import Image, layer
from leaks import expect_no_leak, settled_census
from model import keeper_template
from registries import Registry

from soak.chaos import Chaos
from soak.client import Client
from soak.crew import drive, finish

CLIENTS = 3
# Between faults. A short run has them closer together, so that it meets each kind.
MAX_INTERVAL = 15


def soak(server: Server, registry: Registry, minutes: float, seed: int) -> None:
    keeper_template(server.create(), "keeper", ballast=True)
    files = [random.Random(n).randbytes(4 * MIB) for n in range(8)]
    images = {Image(layer(("data", data, {}))).push(registry.address, f"i{n}"): data for n, data in enumerate(files)}
    baseline = settled_census(server)
    chaos = Chaos(server, random.Random(seed))
    clients = [Client(f"client{n}", server, chaos, random.Random(f"{seed} {n}"), images) for n in range(CLIENTS)]
    drive(clients, chaos, min(MAX_INTERVAL, minutes * 60 / 10), minutes)
    print(server.cli("fsck"))
    finish(server, clients, chaos)
    expect_no_leak(server, baseline)


def main() -> int:
    minutes, seed = float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else random.randrange(1 << 32)
    server = Server(dict(os.environ))
    print(f"soak of {minutes:g} minutes on {server.status()['vmm']['vmm']}: SEED={seed}", flush=True)
    began = time.monotonic()
    try:
        with tempfile.TemporaryDirectory() as folder, Registry(Path(folder)) as registry:
            soak(server, registry, minutes, seed)
    except Exception:
        print("the server's log ends:", *Path(os.environ["AGENTENV_LOG"]).read_text().splitlines()[-80:], sep="\n")
        traceback.print_exc(file=sys.stdout)
        print(f"FAILED after {time.monotonic() - began:.0f} s: SEED={seed}")
        return 1
    print(f"passed: SEED={seed}")
    return 0


sys.exit(main())
