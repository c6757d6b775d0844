"""What survives the death of each process, and what is said of what does not."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from e2b import SandboxException, SandboxState
from harness import MIB, eventually, own_server, sh, spawn


def vmms(server):
    """The PIDs of a server's VMMs that have a guest, found by its memory file."""
    mount = os.stat(server.data_dir.parent / "run" / "vms").st_dev
    device = f" {os.major(mount):02x}:{os.minor(mount):02x} "
    found = []
    for maps in Path("/proc").glob("[0-9]*/maps"):
        try:
            if any(device in line and "/vm/memory" in line for line in maps.read_text().splitlines()):
                found.append(int(maps.parent.name))
        except OSError:
            continue  # it has just ended
    return found


def loss_reason(server, sandbox):
    eventually(lambda: server.request("GET", f"/sandboxes/{sandbox.sandbox_id}").status == 404, "the loss is seen")
    return server.request("GET", f"/sandboxes/{sandbox.sandbox_id}").body["message"]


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
        helpers = [server.pid_of("store"), server.pid_of("images"), *vmms(server)]
        server.stop()
        eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in helpers), "nothing is left running")
        server.start()
        assert sandbox.get_info().state == SandboxState.PAUSED
        assert [p.pid for p in sandbox.connect().commands.list()] == [pid]


@pytest.mark.firecracker
def test_a_vmm_is_confined_and_its_death_is_explained(server, sandbox):
    (pid,) = eventually(lambda: len(found := vmms(server)) == 1 and found, "only this sandbox has a VMM")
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


def test_a_kernel_panic_is_reported(server, sandbox):
    spawn(sandbox, "sleep 1; echo c | sudo tee /proc/sysrq-trigger")
    assert "Kernel panic" in loss_reason(server, sandbox)
    assert sandbox.kill()


def test_the_image_service_may_die_at_any_time(server, sandbox):
    pid = server.pid_of("images")
    assert "Uid:\t0" not in Path(f"/proc/{pid}/status").read_text()
    os.kill(pid, signal.SIGKILL)
    # Nothing has read these files yet.
    assert sh(sandbox, "dpkg --verify less && echo intact | grep intact").endswith("intact")


def test_the_stores_death_loses_running_sandboxes_but_not_paused_ones():
    with own_server() as server:
        running, paused = server.create(), server.create()
        paused.files.write("kept", "yes")
        paused.pause()
        os.kill(server.pid_of("store"), signal.SIGKILL)
        assert "lost" in loss_reason(server, running)
        eventually(lambda: server.run("status").returncode == 0, "the store is back")
        assert paused.connect().files.read("kept") == "yes"


def test_a_damaged_layer_is_named_and_never_run():
    with own_server() as server:
        sandbox = server.create()
        before = server.layers()
        sandbox.pause()
        name, size = max(((n, s) for n, s in server.layers().items() if n not in before), key=lambda layer: layer[1])
        with open(server.data_dir / "snapshots" / "layers" / name, "r+b") as layer:
            layer.seek(4096)
            layer.write(b"\xa5" * (size // 2))
        with pytest.raises(SandboxException, match=f"layer {name} is damaged"):
            sandbox.connect()
        assert sandbox.get_info().state == SandboxState.PAUSED
        assert sandbox.kill()


def test_a_pause_onto_a_full_disk_leaves_the_sandbox_running():
    with own_server() as server:
        server.stop()
        layers = server.data_dir / "snapshots" / "layers"
        saved = layers.rename(layers.with_name("saved"))
        layers.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256M", "small", layers], check=True)
        try:
            subprocess.run(["cp", "-aT", saved, layers], check=True)
            server.start()
            sandbox = server.create()
            digest = sh(sandbox, "head -c 16M /dev/urandom | tee /dev/shm/data | sha256sum")
            free = os.statvfs(layers)
            (layers / "filler").write_bytes(bytes(free.f_bavail * free.f_bsize - 4 * MIB))
            before = server.layers().keys()

            reply = server.request("POST", f"/sandboxes/{sandbox.sandbox_id}/pause")
            assert reply.status == 507
            assert "no space left" in reply.body["message"]
            assert sh(sandbox, "echo alive") == "alive"
            assert sum(size for name, size in server.layers().items() if name not in before) < MIB

            (layers / "filler").unlink()
            sandbox.pause()
            assert sh(sandbox.connect(), "sha256sum </dev/shm/data") == digest
        finally:
            subprocess.run(["umount", "--lazy", layers], check=True)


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
    for command in ("serve --listen :0", "doctor"):
        script = f'{take_away}; exec "$@" agentenv {command} 2>&1'
        done = subprocess.run(["unshare", "-mn", "sh", "-ec", script], env=env, stdout=subprocess.PIPE, check=False)
        assert done.returncode == 1
        assert re.search(words, done.stdout.decode())
