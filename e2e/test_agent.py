"""Commands, terminals and files. TEST_FULL=1 runs the loads at their full sizes."""

import asyncio
import hashlib
import io
import os
import re
import time
from pathlib import Path

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    PtySize,
    SandboxException,
    TimeoutException,
)
from harness import MIB, PATIENCE, count, eventually, fork, sh, spawn


def own_memory(server):
    """The API service's memory that is not files, in bytes."""
    status = Path(f"/proc/{server.pid_of('admin')}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10


@pytest.mark.slow
def test_a_timeout_ends_all_that_a_command_started_and_a_normal_end_does_not(sandbox):
    def listening():
        return sorted(re.findall(r":(900\d) ", sh(sandbox, "ss -Hltn")))

    daemon = "git daemon --port=900{} --listen=127.0.0.1 --detach; until ss -Hltn | grep -q :900{}; do sleep 0.1; done"
    sh(sandbox, daemon.format(1, 1))
    printed = []
    with pytest.raises(TimeoutException):
        sandbox.commands.run(daemon.format(2, 2) + "; echo up; sleep 1000", timeout=10, on_stdout=printed.append)
    assert printed == ["up\n"]
    eventually(lambda: listening() == ["9001"], "only the first daemon is left")


@pytest.mark.firecracker
def test_reconnecting_after_a_pause(sandbox):
    pid = spawn(sandbox, "mkfifo go; read -r word <go; echo $word; exit 4")
    sandbox.pause()
    handle = sandbox.connect().commands.connect(pid, timeout=PATIENCE)
    sh(sandbox, "until [ -p go ]; do sleep 0.1; done; echo later >go")
    with pytest.raises(CommandExitException) as end:
        handle.wait()
    assert (end.value.stdout, end.value.exit_code) == ("later\n", 4)
    with pytest.raises(CommandExitException, match="code 4"):  # the result is kept for a while
        sandbox.commands.connect(pid).wait()


def test_running_out_of_memory(sandbox):
    with pytest.raises(CommandExitException) as end:
        sh(sandbox, "dd if=/dev/zero of=/dev/null bs=450M count=1")
    assert "out of memory" in end.value.error
    assert sh(sandbox, "echo next") == "next"


class Pattern(io.RawIOBase):
    """A stream of a given size that is never whole in memory."""

    def __init__(self, size):
        self.left, self.block, self.hash = size, os.urandom(MIB), hashlib.sha256()

    def readable(self):
        return True

    def readinto(self, buffer):
        data = (self.left.to_bytes(8) + self.block)[: min(len(buffer), self.left)]
        buffer[: len(data)] = data
        self.left -= len(data)
        self.hash.update(data)
        return len(data)


@pytest.mark.slow
def test_files_of_every_size_and_a_full_disk(server, sandbox):
    before, peak = own_memory(server), 0
    for size in (0, 20_000, 540 * MIB):  # the guest has 512 MiB
        sent, received = Pattern(size), hashlib.sha256()
        sandbox.files.write("data", io.BufferedReader(sent, MIB), use_octet_stream=True, request_timeout=5 * PATIENCE)
        peak = max(peak, own_memory(server))
        for chunk in sandbox.files.read("data", format="stream", request_timeout=5 * PATIENCE):
            received.update(chunk)
        assert (sandbox.files.get_info("data").size, received.digest()) == (size, sent.hash.digest())
    assert max(peak, own_memory(server)) - before < 32 * MIB

    sh(sandbox, "fallocate -l 1T filler; true")
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write("more", bytes(40 * MIB), request_timeout=PATIENCE)
    sandbox.files.remove("filler")
    sandbox.files.write("more", "room")


def test_terminals(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=PATIENCE)
    sandbox.pty.resize(terminal.pid, PtySize(rows=40, cols=132))
    terminal.disconnect()
    sandbox.pause()
    terminal, screen = sandbox.connect().pty.connect(terminal.pid, timeout=PATIENCE), []
    sandbox.pty.stream_input(
        terminal.pid, [b"echo size $(tput cols)x", b"$(tput lines) $(stat -c %U $(tty))\n", b"exit\n"]
    )
    assert terminal.wait(on_pty=screen.append).exit_code == 0
    assert b"size 132x40 user" in b"".join(screen)


def test_users_by_name_or_number(sandbox):
    assert [sh(sandbox, "id -u", user=user) for user in ("root", "nobody", "1000", "4242")] == [
        "0",
        "65534",
        "1000",
        "4242",
    ]
    sandbox.files.write("owned", "x", user="0")
    assert sandbox.files.get_info("/root/owned").owner == "root"
    for call in (lambda: sh(sandbox, "true", user="ghost"), lambda: sandbox.files.read("x", user="ghost")):
        with pytest.raises(AuthenticationException, match="ghost"):
            call()


def test_the_filesystem_service(sandbox):
    files = sandbox.files
    assert (files.make_dir("tree/b/deep"), files.make_dir("~/tree/b")) == (True, False)
    files.write("tree/a.txt", "text " * 1000, gzip=True, metadata={"Origin": "test"})
    sh(sandbox, "ln -s a.txt tree/link; ln -s nowhere tree/broken")
    listed = [entry.path.removeprefix("/home/user/tree/") for entry in files.list("tree", depth=2)]
    assert listed == ["a.txt", "b", "b/deep", "broken", "link"]

    info, link = files.get_info("tree/a.txt"), files.get_info("tree/link")
    assert (info.size, info.mode, info.permissions, info.owner) == (5000, 0o644, "-rw-r--r--", "user")
    assert (info.metadata, link.type, link.symlink_target) == ({"origin": "test"}, FileType.SYMLINK, info.path)
    files.write("tree/a.txt", "replaced")
    assert not files.get_info("tree/a.txt").metadata

    # A directory of the image moves like any other.
    assert files.rename("/usr/share/git-core", "moved/here", user="root").path == "/root/moved/here"
    with pytest.raises(FileNotFoundException):
        files.rename("absent", "new/place")
    with pytest.raises(InvalidArgumentException):
        files.list("tree/a.txt")
    files.remove("tree")
    files.remove("tree")
    assert (files.exists("tree"), files.exists("new")) == (False, False)


def test_a_polled_watch_goes_on_in_a_fork_and_after_a_pause(sandbox):
    def expect(watch, wanted):
        seen = set()

        def arrived():
            seen.update((event.type.value, event.name) for event in watch.get_new_events())
            return seen >= wanted

        eventually(arrived, f"{wanted} have been seen")

    sandbox.files.make_dir("watched")
    watch = sandbox.files.watch_dir("watched", recursive=True)
    sh(sandbox, "cd watched; mkdir -p a/b; echo x >a/b/early")
    expect(watch, {("create", "a"), ("create", "a/b/early")})
    fork(sandbox, 1)
    sandbox.pause()
    sh(sandbox.connect(), "cd watched; echo y >a/b/late; chmod 600 a/b/late; mv a/b/late moved; rm moved")
    expect(watch, {("write", "a/b/late"), ("chmod", "a/b/late"), ("rename", "a/b/late"), ("remove", "moved")})
    watch.stop()
    with pytest.raises(SandboxException):
        watch.get_new_events()


@pytest.mark.slow
def test_hundreds_of_commands_open_at_once(server):
    """More than the SDK's usual pool of 200 connections. Each waits until all are open."""
    each = count(25, 50)

    async def scenario():
        options = {"timeout": 0, "request_timeout": 4 * PATIENCE, "shell": ["/bin/sh", "-c"]}
        sandboxes = [await AsyncSandbox.create(timeout=3600, **server.options) for _ in range(10)]
        jobs = [(sandbox, f"{sandbox.sandbox_id}-{n}") for sandbox in sandboxes for n in range(each)]
        handles = await asyncio.gather(
            *(
                s.commands.run(f"read word; echo {label} $word", background=True, stdin=True, **options)
                for s, label in jobs
            )
        )
        assert [len(await sandbox.commands.list()) for sandbox in sandboxes] == [each] * 10
        await asyncio.gather(*(s.commands.send_stdin(h.pid, "go\n") for (s, _), h in zip(jobs, handles, strict=True)))
        results = await asyncio.gather(*(handle.wait() for handle in handles))
        assert [result.stdout for result in results] == [f"{label} go\n" for _, label in jobs]

    asyncio.run(scenario())


def test_a_client_that_stops_reading_holds_up_only_its_command(server, sandbox):
    def written():
        return int(sh(sandbox, f"grep wchar /proc/{flood.pid}/io").split()[1])

    def stalled():
        earlier = written()
        time.sleep(2)
        return earlier > MIB and written() == earlier

    before = own_memory(server)
    flood = sandbox.commands.run("exec cat /dev/zero", background=True, timeout=0)  # and never read from
    eventually(stalled, "the command blocks")
    grown = own_memory(server) - before
    # Whatever the command wrote is somewhere on its way, so that bounds every buffer together, the kernel's too.
    print(f"{written() / MIB:.1f} MiB under way; the server grew by {grown / MIB:.1f} MiB")
    assert grown + written() < 10 * MIB
    assert flood.kill()
