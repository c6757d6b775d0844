"""The second boot: operating."""

import contextlib
import json
import re
import subprocess
import threading
import time
from pathlib import Path

import pytest
from appliance import (
    CONFIG,
    FIRECRACKER,
    PAYLOAD,
    SETTINGS,
    Counter,
    apt,
    host,
    installed,
    needs_controllers,
    needs_firecracker,
    note,
    show,
    unit_of,
)
from e2b import SandboxState
from harness import MIB, PATIENCE, eventually, sh, spawn, upload_program


@pytest.fixture
def server():
    server = installed()
    yield server
    server.kill_all()


@contextlib.contextmanager
def settings(text, apply="systemctl restart agentenv"):
    CONFIG.write_text(text)
    try:
        yield
    finally:
        CONFIG.write_text(SETTINGS)
        host(apply)


@contextlib.contextmanager
def drop_in(text):
    path = Path("/run/systemd/system/agentenv.service.d/test.conf")
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"[Service]\n{text}\n")
    host("systemctl daemon-reload; systemctl stop agentenv")
    try:
        yield
    finally:
        path.unlink()
        host("systemctl daemon-reload; systemctl restart agentenv")


def lost_because(server, sandbox):
    def listed():
        return [s for s in json.loads(server.cli("ls", "--all", "--json")) if s["sandboxID"] == sandbox.sandbox_id]

    reason = eventually(lambda: listed()[0].get("reason"), "the loss is seen")
    reply = server.request("GET", f"/sandboxes/{sandbox.sandbox_id}")
    assert (reply.status, reason in reply.body["message"]) == (404, True)
    return reason


def test_the_first_call_starts_the_api(server):
    eventually(lambda: show("agentenv-boot", "ActiveState") == "inactive", "the boot has ended")
    assert show("agentenv", "ActiveState") == "inactive"
    assert sh(server.create(), "echo hello") == "hello"
    assert show("agentenv", "ActiveState") == "active"


def test_nothing_done_to_the_api_service_harms_a_sandbox(server):
    """A restart, a kill, and an upgrade with needrestart in automatic mode; then the move to the new store."""
    sandbox = server.create(network={"deny_out": ["203.0.113.7"]})
    counter = Counter(sandbox).start()
    spawn(sandbox, f"exec {upload_program(sandbox, 'web.py')} 127.0.0.1 8080")
    spawn(sandbox, "while :; do date >>busy; sleep 0.5; done")
    port = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8080"}
    eventually(lambda: server.request("GET", "/", headers=port).status == 200, "the web server listens")

    def facts():
        vmm = show(unit_of(sandbox), "MainPID")
        assert server.request("GET", "/", headers=port).status == 200
        assert "203.0.113.7" in host(f"nsenter --target {vmm} --net nft list ruleset")
        return sorted(p.pid for p in sandbox.commands.list()), vmm, sandbox.get_info()

    before, store = facts(), show("agentenv-store", "MainPID")
    for count, harm in enumerate(
        (
            lambda: host("systemctl restart agentenv"),
            lambda: host("systemctl kill --signal KILL agentenv"),
            lambda: apt(f"install {PAYLOAD}/dist/0.0.2.deb") + host("needrestart -r a -l 2>&1"),
        ),
        start=1,
    ):
        api = server.status()["pid"]
        harm()
        server.await_successor(api)
        assert (facts(), counter.read(), show("agentenv-store", "MainPID")) == (before, count, store)
    # needrestart did see the store, and would have restarted it but for our override.
    assert "agentenv-store" in host("needrestart -b -l")

    assert (server.status()["release"], server.status()["storeRelease"]) == ("0.0.2", "0.0.1")
    assert "restart-store" in server.cli("doctor")
    began = time.monotonic()
    server.cli("restart-store")
    pids, _, info = facts()
    assert (server.status()["storeRelease"], pids, counter.read()) == ("0.0.2", before[0], 4)
    assert 0 <= (info.end_at - before[2].end_at).total_seconds() <= time.monotonic() - began


def test_requests_wait_in_the_socket_even_while_the_store_restarts(server):
    sandbox, paused = server.create(), server.create()
    counter = Counter(sandbox).start()
    paused.pause()
    states, done = [], threading.Event()

    def ask():
        while not done.wait(0.2):
            try:
                states.append(server.request("GET", f"/sandboxes/{sandbox.sandbox_id}").body["state"])
            except OSError as error:
                states.append(repr(error))

    asker = threading.Thread(target=ask)
    asker.start()
    host("systemctl restart agentenv; systemctl restart agentenv-store")
    done.set()
    asker.join()
    assert set(states) == {"running"}
    assert (counter.read(), paused.get_info().state) == (1, SandboxState.PAUSED)


def test_the_journal_tells_a_sandboxs_story(server):
    sandbox = server.create()
    name = sandbox.sandbox_id
    sh(sandbox, r"printf 'before\033[2J the pause\n' >/dev/console", user="root")
    sandbox.pause()
    sandbox.connect()
    sh(sandbox, "seq -f 'f%g' 500 >/dev/console; sleep 1; echo last >/dev/console", user="root")
    eventually(lambda: "lines left out" in host(f"journalctl SANDBOX_ID={name}"), "the console is logged")
    story = server.cli("logs", name)
    assert re.search("created.*before.*paused.*resumed.*seq -f", story, re.DOTALL), story
    sandbox.kill()
    for story in (host(f"journalctl --output cat SANDBOX_ID={name}"), server.cli("logs", name)):
        assert re.search(r"created from.*console: before\[2J the pause.*paused.*resumed.*killed", story, re.DOTALL)
        assert 0 < len(re.findall(r"console: .*f\d", story)) < 500


def test_each_way_to_lose_a_vm_has_its_reason(server):
    stopped, killed, unseen, orphaned = (server.create() for _ in range(4))
    host(f"systemctl stop {unit_of(stopped)}")
    assert "was stopped on the host" in lost_because(server, stopped)
    host(f"kill -KILL {show(unit_of(killed), 'MainPID')}")
    assert "VMM exited or was killed" in lost_because(server, killed)
    host(f"systemctl stop agentenv; systemctl stop {unit_of(unseen)}")
    assert "was stopped on the host" in lost_because(server, unseen)
    host("systemctl kill --signal KILL agentenv-store")
    assert "the store" in lost_because(server, orphaned)
    eventually(lambda: server.run("status").returncode == 0, "the store is back")
    assert sh(server.create(), "echo again") == "again"
    assert "the store" in server.cli("ls", "--all")
    assert host("systemctl list-units --no-legend --state exited,failed 'agentenv-vm-*'") == ""


def test_one_vmm_cannot_reach_another(server):
    units = [unit_of(server.create()) for _ in range(2)]
    ours, theirs = (show(unit, "MainPID") for unit in units)
    user, other = (host(f"stat -c %u /proc/{pid}") for pid in (ours, theirs))
    assert len({user, other, "0"}) == 3
    slot = units[1].removeprefix("agentenv-vm-").removesuffix(".service")
    paths = [f"/run/agentenv/vms/{slot}/disk", f"/run/agentenv/slots/{slot}/slot/api.sock", f"/proc/{theirs}/mem"]
    paths += [f"/proc/{theirs}/root/{path}" for path in ("vm/disk", "vm/memory", "slot/api.sock")]
    for path in paths:
        assert Path(path).exists()
        assert not Path(f"/proc/{ours}/root{path}").exists()
        # Not even if it had broken out of its root.
        assert subprocess.run(["setpriv", "--reuid", user, "test", "-r", path], check=False).returncode == 1
    report = host(f"systemd-analyze security {units[0]}")
    print(report if FIRECRACKER else report.splitlines()[-1])
    # QEMU needs memory that is writable and executable, which costs a little.
    assert float(re.search(r"level for \S+: ([\d.]+)", report)[1]) <= (1.5 if FIRECRACKER else 1.7)


@needs_controllers
def test_a_guest_that_burns_everything_stays_within_its_limits_and_can_be_paused(server):
    sandbox = server.create()
    group = Path("/sys/fs/cgroup" + show(unit_of(sandbox), "ControlGroup"))
    assert group.parent.name == "agentenv.slice"
    assert [(group / name).read_text().split()[0] for name in ("cpu.max", "pids.max")] == ["200000", "256"]
    fill = (
        "mount -t tmpfs -o size=100% all /mnt; yes | head -c $(($(awk '/MemAvail/ {print $2}' /proc/meminfo) - 16000))k"
    )
    # The file pushes everything else out of the guest's cache, and the tmpfs then takes the cache's place.
    size = sh(sandbox, f"yes | head -c 256M >/big; sync; {fill} >/mnt/data; stat -c %s /mnt/data", user="root")
    spawn(sandbox, "while :; do :; done")
    used, limit = (int((group / name).read_text()) for name in ("memory.current", "memory.max"))
    print(f"the unit uses {used // MIB} of {limit // MIB} MiB")
    assert 200 * MIB < used <= limit < 1024 * MIB
    sandbox.pause()
    assert sh(sandbox.connect(), "stat -c %s /mnt/data; tail -c 2 /mnt/data").split() == [size, "y"]
    assert "oom-kill" not in host("dmesg")


@needs_controllers
def test_the_oom_killer_is_named(server):
    sandbox = server.create()
    host(f"systemctl set-property --runtime {unit_of(sandbox)} MemoryMax=1M")
    assert "OOM killer" in lost_because(server, sandbox)
    eventually(
        lambda: host("systemctl list-units --failed --no-legend 'agentenv*'") == "", "the failed unit is cleared away"
    )


def test_the_watchdog_replaces_an_api_service_that_hangs(server):
    sandbox = server.create()
    with drop_in("WatchdogSec=12\nTimeoutAbortSec=1"):
        api = server.status()["pid"]
        time.sleep(15)
        assert (server.status()["pid"], show("agentenv", "StatusText")[:9]) == (api, "1 running")
        host(f"kill -STOP {api}")
        server.await_successor(api)
        assert "Watchdog timeout" in host("journalctl UNIT=agentenv.service")
        assert sh(sandbox, "echo alive") == "alive"


def test_a_server_that_cannot_start_says_why_and_still_pauses_at_a_stop(server):
    counter = Counter(server.create()).start()
    with drop_in("InaccessiblePaths=/dev/net/tun"):
        assert re.search("cannot start: tun: .*modprobe tun", server.run("status").stderr)
    with settings("vmm = 5", apply="systemctl restart agentenv-store agentenv"):
        host("systemctl stop agentenv")
        reply = server.request("GET", "/v2/sandboxes")
        assert (reply.status, "journalctl -u agentenv" in reply.body["message"]) == (503, True)
        eventually(lambda: "config.toml: line 1" in host("journalctl -u agentenv -n 50"), "the cause is logged")
        host("systemctl stop agentenv-store")
    assert counter.read() == 1


def test_listen_and_data_dir_reach_the_units(server):
    apply = "systemctl daemon-reload; systemctl restart agentenv.socket agentenv-store"
    with settings(f'listen = "127.0.0.1:8123"\ndata_dir = "/srv/100% $agentenv"\n{SETTINGS}', apply):
        host("systemctl stop agentenv")
        assert "systemctl daemon-reload" in server.run("status").stderr
        host(apply)
        assert (server.status()["listen"], server.status()["setUp"]) == ("127.0.0.1:8123", False)
        assert Path("/srv/100% $agentenv/snapshots/layers").is_dir()
    host("rm -r /srv/100*")
    assert server.status()["setUp"]


@needs_firecracker
def test_a_paused_sandbox_keeps_its_firecracker(server):
    old = server.status()["vmm"]["version"]
    new = old[:-1] + str((int(old[-1]) + 1) % 10)
    # The same program under another number stands in for a later release.
    binary = Path("/payload/next")
    binary.write_bytes(Path(FIRECRACKER).read_bytes().replace(old.encode(), new.encode()))
    binary.chmod(0o755)
    sandbox = server.create()
    counter = Counter(sandbox).start()
    sandbox.pause()

    def runs(sandbox):
        return host(f"/proc/{show(unit_of(sandbox), 'MainPID')}/exe --version").split()[1]

    with settings(SETTINGS.replace(FIRECRACKER, str(binary))):
        host("systemctl restart agentenv")
        assert server.status()["vmm"]["version"] == new
        sandbox.connect()
        assert (runs(sandbox), counter.read()) == (f"v{old}", 1)
        assert runs(server.create(request_timeout=5 * PATIENCE)) == f"v{new}"
        print(host("journalctl -u agentenv -n 20"))


def test_leave_a_sandbox_running_for_the_reboot():
    sandbox = installed().create(request_timeout=5 * PATIENCE)
    assert Counter(sandbox).start().read() == 1
    note(sandbox=sandbox.sandbox_id)
