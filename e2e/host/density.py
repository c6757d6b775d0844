"""Many guests on an installed package, over two boots. scripts/test-density runs this."""

import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from appliance import PAYLOAD, SETTINGS, host, installed, note, note_variables, recall
from e2b import Sandbox
from harness import MIB, Server, eventually, sh

T = TypeVar("T")
R = TypeVar("R")

GUESTS = int(os.environ["DENSITY_GUESTS"])
# Small guests use far less than they are promised, and a start may have to wait long for its turn.
DENSE = """
vmm = "qemu"
limits.memory_overcommit = 16
limits.queue_seconds = 50
"""
LEFTOVERS = """
systemctl list-units --all --no-legend 'agentenv-vm-*'
find /run/systemd/dynamic-uid /run/agentenv/slots -mindepth 1
find /tmp /var/tmp -name '*agentenv-vm-*'
ps -eo uid=,pid=,comm= | awk '$1 >= 61184 && $1 <= 65519'
ip -brief link | grep aenv || true
"""


def for_all(what: str, step: Callable[[T], R], items: Iterable[T]) -> list[R]:
    began = time.monotonic()
    with ThreadPoolExecutor(4 * (os.cpu_count() or 1)) as pool:
        results = list(pool.map(step, items))
    print(f"{what}: {len(results)} in {time.monotonic() - began:.1f} s")
    return results


def states(server: Server) -> list[str]:
    return [sandbox["state"] for sandbox in server.listed().values()]


def start(server: Server) -> None:
    """Leaves a sandbox whose ID is in its memory, and nowhere on its disk."""
    sandbox = server.create()
    assert sh(sandbox, f"echo {sandbox.sandbox_id} | tee /dev/shm/id") == sandbox.sandbox_id


def resume(server: Server, name: str) -> None:
    assert sh(Sandbox.connect(name, timeout=3600, **server.options), "cat /dev/shm/id") == name


class TestBeforeTheShutdown:
    def test_installing(self) -> None:
        config = PAYLOAD / "config.toml"
        config.write_text(SETTINGS + DENSE)
        note_variables(host(f"{PAYLOAD}/scripts/install --config {config} {PAYLOAD}/agentenv.deb"))

    def test_all_start_and_answer(self) -> None:
        server = installed()
        for_all("created and answered", start, [server] * GUESTS)
        assert states(server) == ["running"] * GUESTS
        print(f"the VMMs have {server.status()['slots']['privateBytes'] // MIB} MiB of their own")

    def test_all_pause(self) -> None:
        server = installed()
        for_all("paused", lambda name: Sandbox.pause(name, **server.options), server.listed())
        assert states(server) == ["paused"] * GUESTS
        eventually(lambda: server.status()["slots"]["busy"] == 0, "their slots are released")

    def test_all_resume_and_answer(self) -> None:
        server = installed()
        for_all("resumed and answered", lambda name: resume(server, name), server.listed())
        assert states(server) == ["running"] * GUESTS
        note(shutdown=str(time.time()))


class TestAfterTheShutdown:
    def test_all_were_paused(self) -> None:
        print(f"the shutdown and the boot took {time.time() - float(recall()['shutdown']):.1f} s")
        log = host("journalctl --boot -1 --unit agentenv-shutdown --unit agentenv-store | grep -v level=INFO | tail")
        assert states(installed()) == ["paused"] * GUESTS, log
        assert "timed out" not in log

    def test_each_has_its_memory(self) -> None:
        server = installed()

        def resume_and_kill(name: str) -> None:
            resume(server, name)
            assert Sandbox.kill(name, **server.options)

        for_all("resumed, answered and killed", resume_and_kill, server.listed())

    def test_nothing_is_left(self) -> None:
        assert states(installed()) == []
        # That ends the idle slots. The store goes on, so no unit ends merely for being bound to it.
        host("systemctl stop agentenv.socket agentenv.service")
        eventually(lambda: host(LEFTOVERS) == "", "nothing is left of any slot")
        assert "panic" not in host("journalctl --unit 'agentenv*' --output cat")
