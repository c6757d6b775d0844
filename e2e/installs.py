"""The other ways to install, each run away from the checkout. make test-install runs these, beside a server."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import SandboxState
from harness import PATIENCE, Server, eventually, spawn

REPO = Path(__file__).parent.parent
BUILT = Path(os.environ["INSTALLS_BUILT"])
CLONE_NEWNET = 0x40000000


def run_the_demo(programs, cwd):
    env = os.environ | {"WITH_SERVER_BIN": str(programs)}
    command = [REPO / "scripts/with-server", sys.executable, REPO / "examples/demo.py"]
    assert "count 4 -> 304" in subprocess.check_output(command, env=env, cwd=cwd, text=True)


def test_lintian_reports_no_error():
    subprocess.run(["lintian", "--allow-root", "--fail-on", "error", BUILT / "agentenv.deb"], check=True)


def test_the_unpacked_package(tmp_path):
    subprocess.run(["dpkg-deb", "--extract", BUILT / "agentenv.deb", tmp_path], check=True)
    for path in ("man/man1/agentenv.1.gz", "man/man1/agentenv-fork.1.gz", "bash-completion/completions/agentenv"):
        assert (tmp_path / "usr/share" / path).stat().st_size > 200
    run_the_demo(tmp_path / "usr/bin", tmp_path)


def test_make_install_from_a_clone(tmp_path):
    run_the_demo(BUILT / "prefix/bin", tmp_path)


# What a container engine does for a privileged container: namespaces, a root, /dev, and a fresh /run.
CONTAINER = """
mount --bind "$0" "$0"; cd "$0"
mount -t proc proc proc; mount --rbind /dev dev; mount -t tmpfs run run
pivot_root . mnt; umount -l mnt; cd /
exec env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin /usr/local/bin/entrypoint
"""


class Container:
    def __init__(self, root):
        script = f"ip link set lo up; {CONTAINER}"
        self.process = subprocess.Popen(["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", script, root])
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        self.init = int(eventually(children.read_text, "the container has a first process"))

    def exec(self, *args):
        command = ["nsenter", f"--target={self.init}", "--mount", "--pid", "/usr/local/bin/entrypoint", *args]
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    def server(self):
        exports = eventually(lambda: self.exec("env").stdout, "the container serves", 3 * PATIENCE)
        return Server(dict(line.removeprefix("export ").split("=", 1) for line in exports.splitlines()))

    def stop(self):
        os.kill(self.init, signal.SIGTERM)
        assert self.process.wait(PATIENCE) == 0


@pytest.fixture
def own_network():
    """The container listens on the port that the server beside the tests has."""
    libc, home = ctypes.CDLL(None), os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    assert libc.unshare(CLONE_NEWNET) == 0
    yield
    assert libc.setns(home, CLONE_NEWNET) == 0
    os.close(home)


@pytest.mark.usefixtures("own_network")
def test_the_docker_entrypoint_in_a_bare_root():
    root = BUILT / "docker"
    assert not (root / "lib/systemd/systemd").exists()
    container = Container(root)
    sandbox = container.server().create()
    pid = spawn(sandbox, "exec sleep 10000")
    assert "supervisor: plain" in container.exec("doctor").stdout
    container.stop()

    container = Container(root)
    container.server()
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert [p.pid for p in sandbox.connect().commands.list()] == [pid]
    container.stop()
