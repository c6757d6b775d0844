"""Memory that comes back, sleep and fair shares, on an installed package in a lab host with 2 GiB."""

import contextlib
import time
from pathlib import Path

import pytest
from appliance import CONFIG, SETTINGS, Counter, host, installed, show, unit_of
from harness import MIB, PATIENCE, Server, eventually, sh, spawn

LARGE = {"agentenv.memory_mib": "640"}
FILL = "yes | dd bs={}M count=1 iflag=fullblock status=none of="


@pytest.fixture
def server():
    server = installed()
    yield server
    server.kill_all()


@contextlib.contextmanager
def swap(settings=""):
    host("fallocate -l 1G /swap; chmod 600 /swap; mkswap /swap; swapon /swap")
    CONFIG.write_text(f"{settings}\n{SETTINGS}")
    host("systemctl restart agentenv")
    try:
        yield
    finally:
        installed().kill_all()
        CONFIG.write_text(SETTINGS)
        host("systemctl restart agentenv; swapoff /swap; rm /swap")


def available_mib():
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) >> 10


def assert_never_paused(server, sandboxes):
    for sandbox in sandboxes:
        assert server.listed()[sandbox.sandbox_id]["state"] == "running"
        assert "paused" not in server.cli("logs", sandbox.sandbox_id)


def test_twelve_sandboxes_take_turns_at_400_mib(server):
    assert "no swap" in server.cli("doctor")
    sandboxes = [server.create(metadata=LARGE, timeout=7200) for _ in range(12)]
    for sandbox in sandboxes:
        began = time.monotonic()
        assert sh(sandbox, FILL.format(400) + "/dev/null && echo done") == "done"
        print(f"{time.monotonic() - began:.0f} s, then {available_mib()} MiB are available")
    assert_never_paused(server, sandboxes)
    eventually(lambda: max(server.cost(s)["memoryBytes"] for s in sandboxes) < 48 * MIB, "all have given it back")


def test_a_sleeping_sandbox_keeps_its_memory_timers_and_streams(server):
    with swap("sandbox.sleep_after_seconds = 10"):
        assert "not seen to be encrypted" in server.cli("doctor")
        sandbox = server.create(metadata=LARGE)
        counter = Counter(sandbox).start()
        digest = sh(sandbox, "yes agentenv | head -c 100M | tee /dev/shm/data | md5sum")
        stream = sandbox.commands.run("read -r line; echo got $line", stdin=True, background=True, timeout=0)
        eventually(lambda: server.cost(sandbox)["asleep"], "it sleeps", PATIENCE / 4)
        cost = server.cost(sandbox)
        print(cost)
        assert cost["swappedBytes"] > 90 * MIB
        assert cost["unitBytes"] < 32 * MIB
        assert "asleep" in server.cli("top")
        # The agent's timer has gone on taking samples.
        since = int(time.time())
        eventually(lambda: server.request("GET", f"/sandboxes/{sandbox.sandbox_id}/metrics?start={since}").body, "one")
        sandbox.commands.send_stdin(stream.pid, "this\n")
        assert stream.wait().stdout == "got this\n"
        assert not server.cost(sandbox)["asleep"]
        eventually(lambda: server.cost(sandbox)["asleep"], "it sleeps again")
        sandbox.pause()
        assert (sh(sandbox.connect(), "md5sum </dev/shm/data"), counter.read()) == (digest, 1)


def test_under_pressure_an_idle_sandbox_sleeps_and_none_is_paused(server):
    with swap():
        sandbox = server.create(metadata=LARGE)
        sh(sandbox, FILL.format(200) + "/dev/shm/data")
        time.sleep(10)
        assert not server.cost(sandbox)["asleep"]
        # With this floor the host is short of memory, by about as much as the sandbox has.
        CONFIG.write_text(f"limits.min_free_memory_mib = {available_mib() // 2 + 100}\n{SETTINGS}")
        host("systemctl restart agentenv")
        eventually(lambda: server.cost(sandbox)["swappedBytes"] > 150 * MIB, "it sleeps", PATIENCE / 4)
        assert_never_paused(server, [sandbox])


def test_a_team_with_many_busy_sandboxes_gets_no_more_cpu_than_one_with_a_single(server):
    server.cli("team", "create", "single")
    other = Server(server.env | {"E2B_API_KEY": server.cli("key", "create", "--team", "single")})
    crowd, single = [server.create() for _ in range(4)], other.create()
    for sandbox in (single, *crowd):
        spawn(sandbox, "while :; do :; done")
    units = [unit_of(sandbox) for sandbox in crowd]
    eventually(lambda: {show(unit, "CPUWeight") for unit in units} == {"25"}, "the crowd's weights are set")

    def used():
        return sum(server.cost(sandbox)["cpuSeconds"] for sandbox in crowd), other.cost(single)["cpuSeconds"]

    before = used()
    time.sleep(PATIENCE / 60)
    many, one = (after - earlier for after, earlier in zip(used(), before, strict=True))
    print(f"four sandboxes ran for {many:.1f} s, and the single one for {one:.1f} s")
    assert one > many / 2  # with equal weights it would have a quarter
    server.cli("team", "rm", "single")
    assert single.sandbox_id not in server.listed()
