"""What the tests use to look at a server from outside. They run under scripts/with-server."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from e2b import Sandbox

T = TypeVar("T")

MIB = 1 << 20
# Limits on waiting only keep a broken run from hanging. Nested emulation needs them longer.
PATIENCE = 120 * int(os.environ.get("TEST_PATIENCE", "1"))
# Scenarios run at their full counts only on request.
FULL = os.environ.get("TEST_FULL") == "1"
# A command that stops a guest's kernel without a word on the console, so that the server is not told.
SILENT_HALT = "sudo sysctl -q kernel.printk=0; sudo halt -n"


def count(everyday: int, full: int) -> int:
    return full if FULL else everyday


def eventually(probe: Callable[[], T], what: str, patience: float = PATIENCE) -> T:
    """Return probe's first true result."""
    deadline = time.monotonic() + patience
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting until {what}")
        time.sleep(0.05)
    return result


def sh(sandbox: Sandbox, script: str, user: str | None = None) -> str:
    return sandbox.commands.run(script, user=user, timeout=PATIENCE, request_timeout=PATIENCE).stdout.strip()


def spawn(sandbox: Sandbox, script: str) -> int:
    """Start a command that outlives its stream, and return its PID."""
    handle = sandbox.commands.run(script, background=True, timeout=0, request_timeout=PATIENCE)
    handle.disconnect()
    return int(handle.pid)


def upload_program(sandbox: Sandbox, name: str) -> str:
    """Copy a program of e2e/guest into a sandbox and return the command that runs it."""
    sandbox.files.write(f"/tmp/{name}", (Path(__file__).parent / "guest" / name).read_bytes())
    return f"python3 -IS /tmp/{name}"


def fork(sandbox: Sandbox, children: int) -> list[Sandbox]:
    forked = []
    for child in sandbox.fork(count=children, timeout=3600, request_timeout=5 * PATIENCE):
        if isinstance(child, Exception):
            raise child
        forked.append(child)
    return forked


@dataclass
class Reply:
    status: int
    headers: dict[str, str]
    body: Any


@dataclass
class Server:
    """A running server, known by the variables that point the SDKs and the CLI at it."""

    env: dict[str, str]

    @property
    def data_dir(self) -> Path:
        return Path(self.env["AGENTENV_DATA_DIR"])

    @property
    def options(self) -> dict[str, Any]:
        """The SDK's connection options."""
        url = self.env["E2B_API_URL"]
        return {"api_url": url, "sandbox_url": url, "api_key": self.env["E2B_API_KEY"], "request_timeout": PATIENCE}

    def create(self, template: str = "base", **options: Any) -> Sandbox:
        return Sandbox.create(template, **{"timeout": 3600, **self.options, **options})

    def run(self, *args: str, typed: str = "") -> subprocess.CompletedProcess[str]:
        command = ["agentenv", *args]
        return subprocess.run(command, env=self.env, input=typed, capture_output=True, text=True, check=False)

    def cli(self, *args: str) -> str:
        done = self.run(*args)
        assert done.returncode == 0, f"agentenv {' '.join(args)}: {done.stderr}"
        return done.stdout.strip()

    def status(self) -> Any:
        return json.loads(self.cli("status"))

    def request(self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None) -> Reply:
        """Make one call. It carries the key unless headers are given."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        if headers is None:
            headers = {"X-API-Key": self.env["E2B_API_KEY"]}
        request = urllib.request.Request(self.env["E2B_API_URL"] + path, data, headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=PATIENCE)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            content = response.read()
            is_json = content and response.headers.get_content_type() == "application/json"
            return Reply(response.status, dict(response.headers), json.loads(content) if is_json else content)

    def layers(self) -> dict[str, int]:
        """The size of each layer file."""
        sizes = {}
        for entry in os.scandir(self.data_dir / "snapshots" / "layers"):
            with contextlib.suppress(FileNotFoundError):
                sizes[entry.name] = entry.stat().st_size
        return sizes

    def stored_since(self, before: dict[str, int]) -> int:
        return sum(size for name, size in self.layers().items() if name not in before)

    def cost(self, sandbox: Sandbox) -> Any:
        return self.request("GET", f"/sandboxes/{sandbox.sandbox_id}/cost").body

    def fuse_reads(self) -> int:
        return sum(self.status()["store"]["fuseReads"].values())

    def cached_memories(self) -> list[Path]:
        """The memory files that the store has open, once it has warmed those of the paused sandboxes."""
        eventually(lambda: self.status()["warming"] == 0, "the paused sandboxes are warm")
        return list((self.data_dir.parent / "run/vms/.views").iterdir())

    def connect(self, role: str) -> socket.socket:
        conn = socket.socket(socket.AF_UNIX)
        try:
            conn.connect(str(self.data_dir.parent / "run" / ("shared" if role == "images" else "") / f"{role}.sock"))
        except OSError:
            conn.close()
            raise
        return conn

    def pid_of(self, role: str) -> int:
        """The process that listens on one of the server's sockets."""
        with self.connect(role) as conn:
            return int.from_bytes(conn.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[:4], sys.byteorder)

    def call(self, role: str, path: str, body: Any) -> Any:
        """Make a call on one of those sockets."""
        with contextlib.closing(http.client.HTTPConnection("local")) as connection:
            connection.sock = self.connect(role)
            connection.request("POST", path, json.dumps(body))
            return json.load(connection.getresponse())

    def await_services(self) -> None:
        """Wait until they answer, whichever has died."""

        def listens(role: str) -> bool:
            with contextlib.suppress(OSError):
                return self.pid_of(role) > 0
            return False

        eventually(lambda: self.run("status").returncode == 0 == self.run("cache").returncode, "the services are back")
        eventually(lambda: listens("volumes"), "the volume service is back")

    def listed(self) -> dict[str, Any]:
        """All sandboxes by ID, the lost ones too."""
        return {s["sandboxID"]: s for s in json.loads(self.cli("ls", "--all", "--json"))}

    def vmms(self) -> list[int]:
        """The PIDs of the VMMs that have a guest, found by its memory file."""
        mount = os.stat(self.data_dir.parent / "run" / "vms").st_dev
        device = f" {os.major(mount):02x}:{os.minor(mount):02x} "
        found = []
        for maps in Path("/proc").glob("[0-9]*/maps"):
            with contextlib.suppress(OSError):  # it has just ended
                if any(device in line and "/vm/memory" in line for line in maps.read_text().splitlines()):
                    found.append(int(maps.parent.name))
        return found

    def await_successor(self, pid: int) -> None:
        """Wait for scripts/with-server to replace an API service that has been killed."""

        def replaced() -> bool:
            done = self.run("status")
            return done.returncode == 0 and json.loads(done.stdout)["pid"] != pid

        eventually(replaced, "the API service is back")

    def crash(self) -> None:
        pid = self.pid_of("admin")
        os.kill(pid, signal.SIGKILL)
        self.await_successor(pid)

    @contextlib.contextmanager
    def settings(self, text: str) -> Iterator[None]:
        """Run the server of scripts/with-server with more settings, as dotted keys."""
        config = Path(self.env["AGENTENV_CONFIG"])
        before = config.read_text()
        config.write_text(f"{text}\n{before}")
        self.crash()
        try:
            yield
        finally:
            config.write_text(before)
            self.crash()

    def cache(self) -> Any:
        return json.loads(self.cli("cache", "--json"))

    def kill_all(self) -> None:
        if ids := self.cli("ls", "--all", "--quiet").split():
            self.run("rm", *ids)  # one may reach its deadline meanwhile


def loss_reason(server: Server, sandbox: Sandbox) -> str:
    path = f"/sandboxes/{sandbox.sandbox_id}"
    eventually(lambda: server.request("GET", path).status == 404, "the loss is seen")
    return str(server.request("GET", path).body["message"])


class OwnServer(Server):
    """A second server, with its own settings and network namespace, on a socket passed as systemd would."""

    def __init__(self, work: Path, settings: str) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.process: subprocess.Popen[bytes] | None = None
        (work / "config.toml").write_text(f'run_dir = "{work}/run"\nsupervisor = "plain"\nnetwork.dns = []\n{settings}')
        super().__init__({**os.environ, "AGENTENV_CONFIG": f"{work}/config.toml", "AGENTENV_DATA_DIR": f"{work}/data"})

    def start(self) -> None:
        script = 'LISTEN_PID=$$ LISTEN_FDS=1 exec agentenv serve 3<&0 </dev/null >>"$AGENTENV_LOG" 2>&1'
        self.process = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script], env=self.env, stdin=self.listener.fileno()
        )
        eventually(lambda: self.run("status").returncode == 0, "the second server answers")
        for line in self.cli("env").splitlines():
            name, value = line.removeprefix("export ").split("=", 1)
            self.env[name] = value

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            assert self.process.wait(PATIENCE) == 0
            self.process = None


@contextlib.contextmanager
def own_server(
    settings: str = "", set_up: bool = True, disk_mib: int = 0, programs: Path | None = None
) -> Iterator[OwnServer]:
    """With disk_mib its data folder is a filesystem of that size. programs is a folder with another release."""
    with contextlib.ExitStack() as undo:
        work = Path(undo.enter_context(tempfile.TemporaryDirectory(dir=Path(os.environ["AGENTENV_CONFIG"]).parent)))
        if disk_mib:
            (work / "data").mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={disk_mib}M", "small", work / "data"], check=True)
            undo.callback(lambda: subprocess.check_call(["umount", "--lazy", work / "data"]))
        if set_up:
            shutil.copytree(os.environ["AGENTENV_PREPARED"], work / "data", dirs_exist_ok=True)
        server = OwnServer(work, settings)
        if programs:
            server.env["PATH"] = f"{programs}:{server.env['PATH']}"
        undo.enter_context(server.listener)
        server.start()
        undo.callback(server.stop)
        undo.callback(server.kill_all)
        yield server
