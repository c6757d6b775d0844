"""What survives the death of each process, and what is said of what does not."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from e2b import SandboxState
from harness import PATIENCE, eventually, loss_reason, own_server, sh, spawn


@pytest.mark.firecracker
def test_sandboxes_and_deadlines_survive_a_crash_of_the_api(server):
    running, paused, expiring = (server.create() for _ in range(3))
    pid = spawn(running, "exec sleep 10000")
    paused.files.write("kept", "yes")
    paused.pause()
    before = running.get_info()
    expiring.set_timeout(3)
    server.crash()
    assert running.get_info() == before
    assert [p.pid for p in running.commands.list()] == [pid]
    assert paused.connect().files.read("kept") == "yes"
    eventually(lambda: not expiring.is_running(), "the deadline is still enforced")
    running.pause()
    assert [p.pid for p in running.connect().commands.list()] == [pid]


def test_stopping_a_plain_server_pauses_its_sandboxes():
    with own_server() as server:
        sandbox = server.create()
        pid = spawn(sandbox, "exec sleep 10000")
        helpers = [server.pid_of("store"), server.pid_of("images"), *server.vmms()]
        server.stop()
        eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in helpers), "nothing is left running")
        server.start()
        assert sandbox.get_info().state == SandboxState.PAUSED
        assert [p.pid for p in sandbox.connect().commands.list()] == [pid]


@pytest.mark.firecracker
def test_a_vmm_is_confined_and_its_death_is_explained(server, sandbox):
    (pid,) = eventually(lambda: len(found := server.vmms()) == 1 and found, "only this sandbox has a VMM")
    status = dict(
        line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines() if ":\t" in line
    )
    assert (int(status["CapEff"], 16), status["NoNewPrivs"]) == (0, "1")
    assert "0" not in status["Uid"].split()
    assert not Path(f"/proc/{pid}/root{server.data_dir}").exists()
    assert os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")

    os.kill(pid, signal.SIGKILL)
    assert "VMM exited" in loss_reason(server, sandbox)
    assert not sandbox.is_running()
    assert server.cli("ls", "--quiet") == ""
    assert sandbox.kill()


def test_the_image_service_may_die_at_any_time(server, sandbox):
    pid = server.pid_of("images")
    assert "Uid:\t0" not in Path(f"/proc/{pid}/status").read_text()
    os.kill(pid, signal.SIGKILL)
    # Nothing has read these files yet.
    assert sh(sandbox, "dpkg --verify less && echo intact | grep intact").endswith("intact")


def test_after_the_stores_death_sandboxes_go_back_to_their_last_pause_or_snapshot(server):
    never_saved, paused, resumed, snapshotted = sandboxes = [server.create() for _ in range(4)]
    for sandbox in sandboxes:
        sandbox.files.write("/dev/shm/state", "saved")
    paused.pause()
    resumed.pause()
    resumed.connect()
    snapshotted.delete_snapshot(snapshotted.create_snapshot().snapshot_id, **server.options)
    for sandbox in (resumed, snapshotted):
        sandbox.files.write("/dev/shm/state", "later")
    os.kill(server.pid_of("store"), signal.SIGKILL)

    assert "rollback" not in loss_reason(server, never_saved)
    server.await_services()
    assert server.request("POST", f"/sandboxes/{never_saved.sandbox_id}/rollback").status == 409
    assert paused.connect().files.read("/dev/shm/state") == "saved"
    for sandbox in (resumed, snapshotted):
        assert "rollback" in loss_reason(server, sandbox)
        assert "savedAt" in server.listed()[sandbox.sandbox_id]
        server.cli("rollback", sandbox.sandbox_id)
        assert sandbox.files.read("/dev/shm/state") == "saved"


def test_a_running_sandbox_rolls_back_under_its_own_id(server, sandbox):
    pid, deadline = spawn(sandbox, "exec sleep 10000"), sandbox.get_info().end_at
    first = sandbox.create_snapshot().snapshot_id
    sandbox.commands.kill(pid)
    sandbox.files.write("later", "x")
    sandbox.create_snapshot()
    assert "does not exist" in server.run("rollback", sandbox.sandbox_id, "nothing").stderr
    server.cli("rollback", sandbox.sandbox_id, first)
    assert ([p.pid for p in sandbox.commands.list()], sandbox.files.exists("later")) == ([pid], False)
    assert sh(sandbox, "echo $E2B_SANDBOX_ID") == sandbox.sandbox_id
    assert abs((sandbox.get_info().end_at - deadline).total_seconds()) < PATIENCE


@pytest.mark.firecracker
@pytest.mark.parametrize(
    ("take_away", "settings", "words"),
    [
        ("mount -t tmpfs none /dev", "", "FUSE: .*modprobe fuse"),
        ("mount -t tmpfs none /dev/net", "", "tun: .*modprobe tun"),
        ("set -- setpriv --bounding-set -net_admin", "", "nftables: .*modprobe nf_tables"),
        ("mount --bind /dev/null /proc/cpuinfo", 'vmm = "firecracker"', "needs KVM: .*turn on virtualization"),
    ],
)
def test_a_host_that_lacks_something_is_told_the_remedy(tmp_path, take_away, settings, words):
    (tmp_path / "config.toml").write_text(f'run_dir = "/run/unused"\n{settings}')
    env = os.environ | {"AGENTENV_CONFIG": str(tmp_path / "config.toml"), "AGENTENV_DATA_DIR": str(tmp_path / "data")}
    for command in ("serve --listen :0 --insecure-http", "doctor"):
        script = f'{take_away}; exec "$@" agentenv {command} 2>&1'
        done = subprocess.run(["unshare", "-mn", "sh", "-ec", script], env=env, stdout=subprocess.PIPE, check=False)
        assert done.returncode == 1
        assert re.search(words, done.stdout.decode())
