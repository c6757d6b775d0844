"""Pools of restored VMs, a host that is short of memory, the benchmark and the example for RL."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import eventually, sh, spawn


def test_a_vm_from_a_pool_is_like_any_other(server, sandbox):
    sh(sandbox, "mkfifo /tmp/count")
    spawn(sandbox, "n=0; while :; do n=$((n + 1)); echo $n >/tmp/count; sleep 0.2; done")
    sandbox.create_snapshot(name="counting")
    sandbox.kill()
    with server.settings("sandbox.pools = { base = 2, counting = 1 }"):
        eventually(lambda: server.status()["standby"] == 3, "the pools are full")
        first, second = (server.create(envs={"MINE": name}) for name in "ab")
        facts = [
            sh(it, "echo $MINE $E2B_SANDBOX_ID; head -c 9 /dev/urandom | base64").split() for it in (first, second)
        ]
        assert [fact[:2] for fact in facts] == [["a", first.sandbox_id], ["b", second.sandbox_id]]
        assert facts[0][2] != facts[1][2]
        assert "vmm" not in server.request("POST", "/sandboxes", {"templateID": "counting"}).headers["Server-Timing"]
        eventually(lambda: server.status()["standby"] == 3, "the pools are full again")
        assert sh(server.create("counting"), "head -1 /tmp/count") == "1"
        first.pause()
        assert sh(first.connect(), "echo $MINE") == "a"

        server.kill_all()
        server.cli("snapshot", "rm", "counting")
        eventually(lambda: server.status()["slots"]["busy"] == 2, "the deleted snapshot's VM is gone")


@contextlib.contextmanager
def host_memory(tmp_path):
    """Show the server a host of 16 GiB, whose floor is 1 GiB, and return what sets its available MiB."""
    meminfo = tmp_path / "meminfo"
    meminfo.touch()

    def available(mib):
        with meminfo.open("r+") as file:
            file.write(f"MemTotal: {16 << 20} kB\nMemAvailable: {mib << 10:12} kB\n")

    available(8000)
    subprocess.run(["mount", "--bind", meminfo, "/proc/meminfo"], check=True)
    try:
        yield available
    finally:
        subprocess.run(["umount", "--lazy", "/proc/meminfo"], check=True)


@pytest.mark.slow
def test_a_peak_queues_and_pauses_sandboxes(server, tmp_path):
    def state(sandbox):
        return server.listed()[sandbox.sandbox_id]["state"]

    large = server.create()
    digest = sh(large, "yes | head -c 64M | tee /dev/shm/data | md5sum")
    with host_memory(tmp_path) as available, ThreadPoolExecutor() as pool:
        available(1000)
        refusal = server.request("POST", "/sandboxes", {"templateID": "base"})
        assert (refusal.status, "1000 MiB are available" in refusal.body["message"]) == (429, True)
        assert state(large) == "running"

        available(500)
        eventually(lambda: state(large) == "paused", "it is paused")
        assert "short of memory" in server.cli("logs", large.sandbox_id)
        queued = pool.submit(server.create)
        available(3000)
        eventually(lambda: state(large) == "running", "it is resumed")
        assert (sh(large, "md5sum </dev/shm/data"), state(queued.result())) == (digest, "running")

        with server.settings("limits.memory_overcommit = 0.1"):
            server.create()
            assert "memory_overcommit" in server.request("POST", "/sandboxes", {"templateID": "base"}).body["message"]


@pytest.mark.slow
def test_the_benchmark_measures_both_sides_and_leaves_nothing(server):
    before = sorted(path.name for path in server.data_dir.iterdir())
    report = json.loads(server.cli("bench", "--json", "--rounds", "1", "--many", "2"))
    rows = {row["name"]: row for row in report["rows"]}
    assert all(value > 0 for value in rows["pause"]["parts"].values())
    assert sum(rows["pause"]["parts"].values()) == pytest.approx(rows["pause"]["p50"])
    assert ("pause", "baseline: full snapshot and disk copy") in {(it["of"], it["to"]) for it in report["ratios"]}
    assert (server.listed(), sorted(path.name for path in server.data_dir.iterdir())) == ({}, before)
    eventually(lambda: not server.vmms(), "no VM is left")


@pytest.mark.slow
def test_the_benchmark_of_density_names_its_counts_and_leaves_nothing(server):
    report = json.loads(server.cli("bench", "--json", "--only=density", "--rounds=1", "--idle=3", "--slots=12"))
    ratios = {(it["of"], it["to"]) for it in report["ratios"]}
    assert ("ours of a resume beside 3 idle sandboxes", "ours of a resume alone") in ratios
    assert any("slot" in of and "12" in of for of, _ in ratios)
    assert server.listed() == {}
    eventually(lambda: not server.vmms(), "no VM is left")


@pytest.mark.slow
def test_the_rollouts_example_keeps_the_best_attempt(server):
    example = Path(__file__).parents[1] / "examples/rollouts/rollouts.py"
    lines = subprocess.check_output([sys.executable, example], text=True).splitlines()
    assert [line.split()[-1] for line in lines] == ["0.25", "0.50", "1.00", "0.00", "default/best:default"]
    assert server.listed() == {}
    assert sh(server.create("best"), "ls repo; cat repo/stats.py") == "stats.py\nfrom statistics import median"
