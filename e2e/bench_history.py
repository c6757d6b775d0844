"""Times a diff in a small image and in a large one, and a short command. make bench-history runs this."""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from e2b import Sandbox
from harness import MIB, Server, sh
from images import Image, large_system, packed

ROUNDS = 15
TEN_FILES = "for f in $(find /usr/lib/python3*/json /usr/lib/python3*/html /usr/lib/python3*/http -name '*.py' | head); do echo >>$f; done"  # noqa: E501


def compare(title: str, rounds: int, cases: dict[str, Callable[[], object]]) -> None:
    """The cases take turns, so that other load falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, case in cases.items():
            began = time.perf_counter()
            case()
            times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(samples[1:]) for name, samples in times.items()}
    first, second = medians.values()
    print(title, *(f"{name} {1000 * median:.1f} ms," for name, median in medians.items()), f"{second / first:.2f}x")


def diff(server: Server, sandbox: Sandbox) -> None:
    changes = server.request("GET", f"/sandboxes/{sandbox.sandbox_id}/diff?patch=true").body
    assert len(changes) == 10, changes


def main(server: Server) -> None:
    with tempfile.TemporaryDirectory() as folder:
        large = Image(packed(large_system(1024 * MIB), level=0)).as_layout(Path(folder))
        server.cli("pull", large, "--name", "large")
    sandboxes = {name: server.create(name) for name in ("base", "large")}
    for sandbox in sandboxes.values():
        sh(sandbox, TEN_FILES, user="root")
    cases: dict[str, Callable[[], object]] = {name: functools.partial(diff, server, s) for name, s in sandboxes.items()}
    compare("A diff of 10 files, running:", ROUNDS, cases)
    for sandbox in sandboxes.values():
        sandbox.pause()
    compare("The same, paused:", ROUNDS, cases)

    sandbox = sandboxes["base"].connect()
    times = []
    for _ in range(100):
        began = time.perf_counter()
        sh(sandbox, "echo hello")
        times.append(time.perf_counter() - began)
    print(f"A short command: {1000 * statistics.median(times):.1f} ms. BenchmarkRecordACommand has the history's part.")


main(Server(dict(os.environ)))
