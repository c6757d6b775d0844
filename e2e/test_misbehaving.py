"""A guest that misbehaves harms only itself, and ends in a state that names the cause."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
from e2b import CommandExitException, SandboxException
from harness import PATIENCE, eventually, loss_reason, sh


def go_back(server, sandbox):
    server.cli("rollback", sandbox.sandbox_id)
    assert sh(sandbox, "cat /dev/shm/mark") == "saved"


def saved(server):
    """A sandbox, and a snapshot of it."""
    sandbox = server.create()
    sh(sandbox, "echo saved >/dev/shm/mark")
    return sandbox, sandbox.create_snapshot().snapshot_id


@pytest.mark.parametrize(
    "script",
    [
        "kill -9 -1; for signal in $(seq 31); do kill -$signal 1; done",
        pytest.param(
            "bomb() { bomb | bomb & }; mkfifo never; bomb 2>/dev/null; read -t 40 <>never", marks=pytest.mark.slow
        ),
        pytest.param("rm -rf /* 2>/dev/null", marks=pytest.mark.slow),
    ],
)
def test_the_agent_outlives_whatever_root_does(server, script):
    sandbox, snapshot = saved(server)
    with contextlib.suppress(CommandExitException):
        sh(sandbox, script, user="root")
    assert sandbox.is_running(request_timeout=PATIENCE)
    assert sandbox.pause()
    assert sandbox.connect().is_running(request_timeout=PATIENCE)
    server.cli("rollback", sandbox.sandbox_id, snapshot)
    assert sh(sandbox, "cat /dev/shm/mark") == "saved"
    assert sandbox.kill()


@pytest.mark.firecracker
def test_a_guest_that_shuts_down_says_how_and_starts_again_from_its_disk(server, sandbox):
    ends = {"halt": "halted", "reboot": "rebooted", "poweroff": "powered off", "echo c >/proc/sysrq-trigger": "panic"}
    for command, reason in ends.items():
        sh(sandbox, f"echo {reason} >>history; sync")
        cut_off = server.run("exec", "--user", "root", sandbox.sandbox_id, "sh", "-c", command)
        assert cut_off.returncode != 0
        assert reason in cut_off.stderr
        assert reason in loss_reason(server, sandbox)
        server.cli("resume", "--from-disk", sandbox.sandbox_id)
    assert sh(sandbox, "cat history").splitlines() == list(ends.values())


def test_a_guest_that_ends_while_the_api_is_down_keeps_its_disk(server, sandbox):
    api = server.pid_of("admin")
    sh(sandbox, "echo kept >file; sync; (sleep 2; sudo reboot) >/dev/null 2>&1 &")
    os.kill(api, signal.SIGSTOP)
    try:
        eventually(lambda: not server.vmms(), "the VM has ended")
    finally:
        os.kill(api, signal.SIGKILL)
    server.await_successor(api)
    assert "rebooted" in loss_reason(server, sandbox)
    server.cli("resume", "--from-disk", sandbox.sandbox_id)
    assert sh(sandbox, "cat file") == "kept"


def test_a_guest_that_only_prints_a_halt_runs_on(sandbox):
    assert sh(sandbox, "echo 'reboot: System halted' >/dev/console; sleep 4; echo alive", user="root") == "alive"


@pytest.mark.slow
@pytest.mark.firecracker
def test_a_guest_that_cuts_its_network_fails_commands_with_the_cause(server):
    sandbox, _ = saved(server)
    for script in ("ip link set eth0 down", "ip address flush dev eth0", "iptables -P INPUT DROP"):
        cut_off = server.run("exec", "--user", "root", sandbox.sandbox_id, "sh", "-c", f"{script}; sleep 100000")
        assert "its network device is down" in cut_off.stderr
        with pytest.raises(SandboxException, match="its network device is down"):
            sh(sandbox, "true")
        go_back(server, sandbox)
    sh(sandbox, "(sleep 1; sudo ip link set eth0 down) >/dev/null 2>&1 &")
    assert sandbox.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        "fsfreeze -f /var/lib/docker; (echo stuck >/file) >/dev/null 2>&1 &",
        "yes flood >/dev/console 2>&1 &",
        "date -s @0",
    ],
)
def test_no_call_hangs_on_a_frozen_disk_a_flood_or_a_wrong_clock(server, sandbox, script):
    log = Path(os.environ["AGENTENV_LOG"])
    before, began = log.stat().st_size, time.monotonic()
    sh(sandbox, f"{script}\nsleep 3", user="root")
    assert sandbox.pause()
    assert abs(int(sh(sandbox.connect(), "date +%s")) - time.time()) < PATIENCE
    assert len(server.cli("logs", sandbox.sandbox_id)) < 100_000
    sandbox.get_metrics()
    assert sandbox.kill()
    assert log.stat().st_size - before < 100_000 + 1000 * (time.monotonic() - began)
