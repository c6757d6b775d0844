"""Counts everything that a server could leak."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

from harness import PATIENCE, Server

ROLES = ("admin", "store", "images", "volumes", "egress")
# Idle connections come and go, and each has a descriptor and up to three goroutines. Heaps have bounded caches.
SLACK = {"descriptors": 40, "goroutines": 100, "heap": 16 << 20}


def census(server: Server) -> dict[str, int]:
    server.cli("cache", "clear", "--indexes")
    server.cli("gc")
    status, run = server.status(), server.data_dir.parent / "run"
    idle = status["slots"]["idle"]
    namespaces, processes = set(), 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            processes += (process / "comm").read_text().startswith(("agentenv", "qemu", "firecracker"))
            namespaces.add(os.readlink(process / "ns/net"))
    counts = {
        "sandboxes": len(server.cli("ls", "--all", "--quiet").split()),
        "busy slots": status["slots"]["busy"],
        "slots in the store": status["store"]["slots"] - idle,
        "folders of slots": len(os.listdir(run / "slots")) - idle,
        "processes": processes - idle,
        "namespaces": len(namespaces) - idle,
        "links": subprocess.check_output(["ip", "-brief", "link"], text=True).count("aenv") - idle,
        "mounts": len(Path("/proc/self/mounts").read_text().splitlines()),
    }
    for role in ROLES:
        descriptors = Path(f"/proc/{server.pid_of(role)}/fd")
        held = [os.path.realpath(path) for path in descriptors.iterdir()]
        counts[f"{role} descriptors"] = len(held)
        counts[f"{role} deleted files"] = sum(path.endswith("(deleted)") for path in held)
        counts[f"{role} goroutines"] = server.call(role, "/v1/about", {})["goroutines"]
        counts[f"{role} heap"] = server.call(role, "/v1/heap", {})
    counts["admin descriptors"] -= 2 * idle
    counts["admin goroutines"] -= 2 * idle
    for folder in ("snapshots", "images"):
        files = [path for path in (server.data_dir / folder).rglob("*") if path.is_file() and path.name != "pins"]
        counts[f"bytes of {folder}"] = sum(path.stat().st_size for path in files)
    return counts


def expect_no_leak(server: Server, baseline: dict[str, int]) -> None:
    deadline = time.monotonic() + PATIENCE / 2
    while True:
        try:
            now = census(server)
        except FileNotFoundError:  # something was still being cleared away
            continue
        grown = {
            name: (baseline[name], n) for name, n in now.items() if n > baseline[name] + SLACK.get(name.split()[-1], 0)
        }
        if not grown:
            return
        assert time.monotonic() < deadline, f"leaked, as (before, after): {grown}"
        time.sleep(0.5)


def settled_census(server: Server) -> dict[str, int]:
    """The first that is the same twice in a row."""
    before: dict[str, int] = {}
    while True:
        with contextlib.suppress(FileNotFoundError):
            now = census(server)
            if all(now[name] == before.get(name) or name.split()[-1] in SLACK for name in now):
                return now
            before = now
        time.sleep(0.5)
