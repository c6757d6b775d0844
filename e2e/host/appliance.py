"""What the tests of an installed package share. They run as root in the lab host, one file for each of its boots."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox
from harness import PATIENCE, Server, eventually, sh, spawn

PAYLOAD = Path("/payload")
CONFIG = Path("/etc/agentenv/config.toml")
# What one boot leaves for the next.
NOTES = Path("/root/notes.json")

FIRECRACKER = os.environ.get("FIRECRACKER_BIN")
needs_firecracker = pytest.mark.skipif(not FIRECRACKER, reason="this host is a container, without KVM")
needs_controllers = pytest.mark.skipif(
    not Path("/sys/fs/cgroup/system.slice/memory.max").exists(), reason="this host has no cgroup controllers"
)

SETTINGS = f"""
setup.files = "{PAYLOAD}/cache/files"
sandbox.cpus = 1
sandbox.memory_mib = 256
sandbox.idle_slots = 1
sandbox.guest_timeout_seconds = 200
network.dns = ["203.0.113.53"]
""" + (f'vmm = "firecracker"\nfirecracker.binary = "{FIRECRACKER}"\n' if FIRECRACKER else "")


def host(script: str) -> str:
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=False, timeout=10 * PATIENCE)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def show(unit: str, name: str) -> str:
    return host(f"systemctl show --value --property {name} {unit}")


def recall() -> dict[str, str]:
    return dict(json.loads(NOTES.read_text())) if NOTES.exists() else {}


def note(**facts: str) -> None:
    NOTES.write_text(json.dumps(recall() | facts))


def note_variables(exports: str) -> None:
    note(**dict(line.removeprefix("export ").split("=", 1) for line in exports.splitlines()))


def installed() -> Server:
    os.environ.update({name: value for name, value in recall().items() if name.startswith("E2B_")})
    return Server(dict(os.environ))


def apt(arguments: str) -> str:
    options = "--yes -o Dpkg::Options::=--force-confold"
    return host(f"DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=a apt-get {options} {arguments} 2>&1")


def unit_of(sandbox: Sandbox) -> str:
    def named() -> list[str]:
        units = json.loads(host("systemctl list-units --output=json 'agentenv-vm-*'"))
        return [unit["unit"] for unit in units if sandbox.sandbox_id in unit["description"]]

    (name,) = eventually(named, "a unit is named for the sandbox")
    return name


class Counter:
    """A process in a sandbox whose count exists only in its memory."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    def start(self) -> "Counter":
        sh(self.sandbox, "mkfifo /tmp/count")
        spawn(self.sandbox, "n=0; while :; do n=$((n + 1)); echo $n >/tmp/count; sleep 0.2; done")
        return self

    def read(self) -> int:
        return int(sh(self.sandbox, "head -1 /tmp/count"))


def await_setup() -> None:
    eventually(lambda: show("agentenv-setup", "SubState") != "running", "setup ends", 10 * PATIENCE)
    assert show("agentenv-setup", "SubState") == "exited", host("journalctl -u agentenv-setup -n 30")


def main_job(server: Server) -> None:
    sandbox = server.create()
    counter = Counter(sandbox).start()
    assert counter.read() == 1
    sandbox.pause()
    sandbox.connect()
    (child,) = sandbox.fork(count=1, request_timeout=PATIENCE)
    assert isinstance(child, Sandbox)
    assert (counter.read(), Counter(child).read()) == (2, 2)
    server.kill_all()
