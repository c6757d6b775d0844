"""The CLI."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from harness import MIB, PATIENCE, Server, eventually, fork, sh

REPO = Path(__file__).parent.parent


def test_a_sandbox_from_start_to_finish(server):
    name = server.cli("run", "--env", "A=b=c")
    assert server.cli("exec", name, "sh", "-c", 'echo "$A" "$0" | tee note', "$(x) --flag") == "b=c $(x) --flag"
    done = server.run("exec", "--user", "root", "--workdir", "/tmp", name, "--", "sh", "-c", "id -un; pwd >&2; exit 7")
    assert (done.returncode, done.stdout, done.stderr) == (7, "root\n", "/tmp\n")
    assert "not found in PATH" in server.run("exec", name, "no-such-program").stderr

    server.cli("pause", name)
    assert re.search(rf"^{name} +paused +base +2 +512 MiB", server.cli("ls"), re.MULTILINE)
    assert f"agentenv resume {name}" in server.run("exec", name, "true").stderr
    server.cli("resume", name)
    children = server.cli("fork", name, "-n", "2").split()
    assert [server.cli("exec", child, "cut", "-c1-3", "note") for child in children] == ["b=c"] * 2
    assert {s["sandboxID"]: s.get("parentID") for s in json.loads(server.cli("ls", "--json"))} == {
        name: None,
        **dict.fromkeys(children, name),
    }
    (grandchild,) = server.cli("fork", children[0]).split()
    server.cli("rm", children[0])
    tree = server.cli("ls", "--tree").splitlines()[1:]
    assert [re.match(r"\W*\w+", line)[0] for line in tree] == [
        name,
        f"└─ {children[1]}",
        children[0],
        f"└─ {grandchild}",
    ]
    children[0] = grandchild
    done = server.run("rm", name, "nosuchsandbox", *children)
    assert (done.returncode, "nosuchsandbox" in done.stderr) == (1, True)
    assert server.run("run", "--", "sh", "-c", "exit 3").returncode == 3
    assert server.cli("ls", "--quiet") == ""


def test_doctor(server):
    report = server.cli("doctor")
    assert re.search(r"ok +VMM: (QEMU|Firecracker)", report)
    assert re.search(r"ok +supervisor: (plain|systemd)", report)


def test_with_server_passes_on_input_and_status_and_leaves_nothing():
    script = 'read -r line; echo "$line"; echo "$AGENTENV_DATA_DIR"; agentenv run >/dev/null; exit 42'
    done = subprocess.run(
        [REPO / "scripts/with-server", "sh", "-c", script], input="typed\n", capture_output=True, text=True, check=False
    )
    typed, data_dir = done.stdout.split()
    assert (done.returncode, typed) == (42, "typed")
    assert not Path(data_dir).parent.exists()
    assert not [p for p in Path("/proc").glob("[0-9]*/mountinfo") if str(Path(data_dir).parent) in p.read_text()]


@pytest.mark.slow
def test_the_demo(server):
    output = subprocess.check_output([sys.executable, REPO / "examples/demo.py"], text=True)
    assert re.findall(r"count 4 -> (\d+)", output) == ["104", "204", "304"]


def remote(server):
    """The CLI as on another machine, which has the variables but not the local socket."""
    return Server(server.env | {"AGENTENV_CONFIG": "/dev/null", "AGENTENV_DATA_DIR": "/nowhere"})


def test_exec_passes_on_input_signals_and_status(server, sandbox):
    server, name = remote(server), sandbox.sandbox_id
    text = "line é\n" * 200_000
    assert server.run("exec", name, "cat", typed=text).stdout == text
    assert (done := server.run("exec", name, "head", "-1", typed=text)).stdout == "line é\n"
    assert done.returncode == 0
    assert server.run("exec", "-n", name, "cat", typed=text).stdout == ""
    assert server.run("exec", name, "sh", "-c", "kill -TERM $$").returncode == 128 + signal.SIGTERM

    script = "trap 'exit 9' INT; echo ready; while :; do sleep 0.1; done"
    command = ["agentenv", "exec", "-n", name, "sh", "-c", script]
    with subprocess.Popen(command, env=server.env, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 9


class Terminal:
    """The CLI on a terminal."""

    def __init__(self, server, *args):
        self.fd, self.inner = pty.openpty()
        self.seen = ""
        self.resize(24, 100)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.inner)
        self.process = subprocess.Popen(["setsid", "--ctty", "agentenv", *args], env=server.env, **streams)

    def resize(self, rows, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, text):
        os.write(self.fd, text.encode())

    def expect(self, text):
        while text not in self.seen:
            assert select.select([self.fd], [], [], PATIENCE)[0], f"no {text!r} in {self.seen!r}"
            self.seen += os.read(self.fd, 65536).decode(errors="replace")
        self.seen = self.seen.split(text, 1)[1]


def test_shell(server, sandbox):
    terminal = Terminal(remote(server), "shell", sandbox.sandbox_id)
    terminal.expect("$ ")
    terminal.type("stty size\r")
    terminal.expect("24 100")
    terminal.resize(30, 90)
    terminal.type(
        'until [ "$(stty size)" = "30 90" ]; do sleep 0.1; done; sh -c \'echo $((6 * 7)); exec sleep 1000\'\r'
    )
    terminal.expect("42")
    terminal.type("\x03")
    terminal.expect("$ ")
    terminal.type("exit 5\r")
    assert terminal.process.wait(PATIENCE) == 5
    assert termios.tcgetattr(terminal.inner)[3] & termios.ECHO
    assert "needs a terminal" in server.run("shell", sandbox.sandbox_id).stderr


def test_cp(server, sandbox, tmp_path):
    server, name = remote(server), sandbox.sandbox_id
    tree = tmp_path / "a: tree"
    (tree / "empty").mkdir(parents=True)
    (tree / "run $(me)").write_bytes(content := os.urandom(3 * MIB))
    (tree / "run $(me)").chmod(0o750)
    (tree / "link").symlink_to("/etc/hostname")
    server.cli("cp", str(tree), f"{name}:new/")
    facts = sh(sandbox, "cd 'new/a: tree'; stat -c '%n|%U|%F' *; stat -c %a run*")
    assert facts.split("\n") == [
        "empty|user|directory",
        "link|user|symbolic link",
        "run $(me)|user|regular file",
        "750",
    ]

    server.cli("cp", f"{name}:new/a: tree", str(tmp_path / "back"))
    assert sorted(path.name for path in (tmp_path / "back").iterdir()) == ["empty", "link", "run $(me)"]
    assert os.readlink(tmp_path / "back/link") == "/etc/hostname"
    assert (tmp_path / "back/run $(me)").stat().st_mtime_ns == (tree / "run $(me)").stat().st_mtime_ns
    terminal = Terminal(server, "cp", f"{name}:new/a: tree/run $(me)", str(tmp_path))
    terminal.expect("Copying")
    assert (terminal.process.wait(PATIENCE), (tmp_path / "run $(me)").read_bytes()) == (0, content)

    for source, destination, words in (
        (f"{name}:absent", str(tmp_path), "no such file"),
        (str(tmp_path / "absent"), f"{name}:", "no such file"),
        (str(tree), f"{name}:/etc/passwd", "not a directory"),
        ("one", "other", "exactly one"),
    ):
        assert words in server.run("cp", source, destination).stderr


def test_snapshots_templates_top_and_logs(server, sandbox):
    server, name = remote(server), sandbox.sandbox_id
    sh(sandbox, "echo kept >/dev/shm/note; echo from the guest >/dev/console", user="root")
    snapshot = server.cli("snapshot", "create", name, "--name", "checkpoint:1")
    assert re.search(rf"^{snapshot} +{name} ", server.cli("snapshot", "ls"), re.MULTILINE)
    assert server.cli("run", snapshot, "--", "cat", "/dev/shm/note") == "kept"
    server.cli("snapshot", "rm", snapshot)
    assert json.loads(server.cli("snapshot", "ls", "--json")) == []
    assert re.search(r" shared/base +2 +512 MiB +20.0 GiB +1 ", server.cli("template", "ls"))
    assert "takes an admin key" in server.run("template", "rm", "base").stderr
    assert server.run("template", "list-all").returncode == 1
    server.cli("gc")

    eventually(lambda: "sample" in json.loads(server.cli("top", "--json"))[0], "the guest has measured itself")
    assert re.search(rf"^{name} +base +\d+% +\d+ MiB / 4\d\d MiB", server.cli("top"), re.MULTILINE)

    with subprocess.Popen(
        ["agentenv", "logs", "-f", name], env=server.env, stdout=subprocess.PIPE, text=True
    ) as follow:
        assert "created from" in follow.stdout.readline()
        sandbox.pause()
        assert any("paused" in line for line in follow.stdout)
        assert re.search("console: from the guest.*paused", server.cli("logs", name), re.DOTALL)
        sandbox.kill()
        assert follow.wait(PATIENCE) == 0
    assert server.cli("logs", name).endswith("sandbox killed")
    assert "not found" in server.run("logs", "unknown").stderr


def test_prometheus_metrics(server, sandbox):
    def scrape():
        reply = server.request("GET", "/metrics", headers={"Authorization": f"Bearer {server.env['E2B_API_KEY']}"})
        pairs = (line.rsplit(" ", 1) for line in reply.body.decode().splitlines() if line.startswith("agentenv_"))
        return {name.removeprefix("agentenv_"): float(value) for name, value in pairs}

    before = scrape()
    (child,) = fork(sandbox, 1)
    child.pause()
    server.request("POST", f"/sandboxes/{child.sandbox_id}/fork")
    after = scrape()
    for operation, outcome in (("pause", "ok"), ("fork", "ok"), ("fork", "refused")):
        key = f'operation_duration_seconds_count{{operation="{operation}",outcome="{outcome}"}}'
        assert after[key] == before.get(key, 0) + 1
    assert [after[f'sandboxes{{state="{state}"}}'] for state in ("running", "paused")] == [1, 1]
    assert after["memory_promised_bytes"] == 512 * MIB
    assert min(after["memory_private_bytes"], after["image_imported_bytes"]) > MIB
    assert min(after['slots{state="busy"}'], after['service_up{service="store"}']) >= 1
    assert server.request("GET", "/metrics", headers={}).status == 401
