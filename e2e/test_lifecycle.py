"""The main job, through the stock Python SDK."""

import asyncio
import re
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest
from e2b import (
    AsyncSandbox,
    CommandExitException,
    FileNotFoundException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)
from harness import MIB, PATIENCE, eventually, fork, sh, spawn

COUNTER = "mkfifo /tmp/add /tmp/total; n=0; while read -r i </tmp/add; do n=$((n + i)); echo $n >/tmp/total; done"


def adding(n):
    return f"until [ -p /tmp/total ]; do sleep 0.1; done; echo {n} >/tmp/add; cat /tmp/total"


def described_sandboxes():
    """The sandboxes that running units are named for."""
    units = subprocess.check_output(["systemctl", "list-units", "--no-legend", "--full", "agentenv-vm-*"], text=True)
    return sorted(re.findall(r"running\s+agentenv sandbox (\w+)$", units, re.MULTILINE))


@pytest.mark.firecracker
def test_create_pause_resume_fork(server):
    def expect_units(*sandboxes):
        if server.status()["supervisor"] == "systemd":
            wanted = sorted(s.sandbox_id for s in sandboxes)
            eventually(lambda: described_sandboxes() == wanted, f"the units are those of {wanted}")

    parent = server.create(envs={"COLOUR": "teal"}, metadata={"run": "7"})
    pid = spawn(parent, COUNTER)
    parent.files.write("note.txt", "from the parent")
    assert sh(parent, adding(5)) == "5"
    expect_units(parent)

    assert parent.pause() is True
    assert parent.get_info().state == SandboxState.PAUSED
    assert not parent.is_running()
    expect_units()
    parent.connect()
    assert sh(parent, adding(1)) == "6"

    children = fork(parent, 3)
    expect_units(parent, *children)
    for number, child in enumerate(children, start=1):
        assert sh(child, adding(100 * number)) == str(6 + 100 * number)
        assert [p.pid for p in child.commands.list()] == [pid]
        assert sh(child, "echo $E2B_SANDBOX_ID $COLOUR") == f"{child.sandbox_id} teal"
        assert child.files.read("note.txt") == "from the parent"
        assert child.get_info().metadata == {"run": "7"}
        child.files.write("note.txt", f"from child {number}")
    assert [child.files.read("note.txt") for child in children] == [f"from child {n}" for n in (1, 2, 3)]
    assert (sh(parent, adding(0)), parent.files.read("note.txt")) == ("6", "from the parent")

    assert parent.kill() is True
    assert parent.kill() is False
    # A child's pause must store what it inherited, which nothing has made durable yet.
    children[0].pause()
    assert sh(children[0].connect(), adding(0)) == "106"
    expect_units(*children)


def test_async_sdk(server):
    async def scenario():
        async def run(sandbox, script):
            return (await sandbox.commands.run(script, timeout=PATIENCE)).stdout.strip()

        parent = await AsyncSandbox.create(**server.options)
        await (await parent.commands.run(COUNTER, background=True, timeout=0)).disconnect()
        await parent.files.write("note.txt", "async")
        assert await run(parent, adding(2)) == "2"
        assert await parent.pause()
        await parent.connect()
        children = await parent.fork(count=2)
        counts = await asyncio.gather(*(run(child, adding(n)) for n, child in enumerate(children, start=10)))
        assert counts == ["12", "13"]
        snapshot = await parent.create_snapshot()
        copy = await AsyncSandbox.create(snapshot.snapshot_id, **server.options)
        assert (await run(copy, adding(0)), await copy.files.read("note.txt")) == ("2", "async")
        assert len(await AsyncSandbox.list(**server.options).next_items()) == 4
        assert await copy.kill()

    asyncio.run(scenario())


def test_commands(sandbox):
    assert sh(sandbox, "whoami; pwd; sudo whoami; python -V | cut -d. -f1").split("\n") == [
        "user",
        "/home/user",
        "root",
        "Python 3",
    ]
    assert (
        sandbox.commands.run("echo $A; pwd", envs={"A": "$B `x`"}, cwd="/tmp", user="root").stdout == "$B `x`\n/tmp\n"
    )
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo out; echo err >/dev/stderr; exit 3")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (3, "out\n", "err\n")
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 1000", timeout=2)
    with pytest.raises(SandboxException, match="does not exist"):
        sandbox.commands.run("true", cwd="/nowhere")

    cat = sandbox.commands.run("cat", background=True, stdin=True, timeout=PATIENCE)
    sandbox.commands.send_stdin(cat.pid, "typed")
    sandbox.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "typed"
    pid = spawn(sandbox, "exec sleep 1000")
    assert sandbox.commands.kill(pid) is True
    assert sandbox.commands.list() == []


def test_files(sandbox):
    content = bytes(range(256)) * (2 * MIB // 256)
    assert sandbox.files.write("deep/er/a b.bin", content).path == "/home/user/deep/er/a b.bin"
    assert sandbox.files.read("deep/er/a b.bin", format="bytes") == content
    assert sh(sandbox, "stat -c %U:%a deep deep/er/*").split() == ["user:755", "user:644"]
    sandbox.files.write_files([{"path": "/tmp/x/one", "data": "1"}, {"path": "two", "data": ""}])
    assert (sandbox.files.read("/tmp/x/one"), sandbox.files.read("two")) == ("1", "")
    assert sandbox.files.read("/proc/sys/kernel/ostype") == "Linux\n"
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("absent")


def test_kernel_modules_load_on_demand(sandbox):
    script = "ip link add one type veth peer name two && ip tuntap add three mode tun && modprobe nf_tables && lsmod"
    assert {"veth", "tun", "nf_tables"} <= set(sh(sandbox, script, user="root").split())


def test_deadlines(server):
    doomed, kept = server.create(), server.create(lifecycle={"on_timeout": "pause"})
    end = doomed.get_info().end_at
    doomed.connect(timeout=60)
    assert doomed.get_info().end_at == end, "connect only ever extends"
    doomed.connect(timeout=7200)
    assert doomed.get_info().end_at > end + timedelta(minutes=59)

    kept.files.write("kept", "yes")
    doomed.set_timeout(1)
    kept.set_timeout(1)
    eventually(lambda: not doomed.is_running(), "the deadline kills one")
    with pytest.raises(SandboxNotFoundException):
        doomed.get_info()
    eventually(lambda: kept.get_info().state == SandboxState.PAUSED, "the deadline pauses the other")
    assert kept.connect().files.read("kept") == "yes"


def test_list_filters_and_pages(server):
    def ids(order=None, **query):
        pages = Sandbox.list(SandboxQuery(**query), limit=2, order=order, **server.options)
        found = []
        while pages.has_next:
            found += [s.sandbox_id for s in pages.next_items()]
        return found

    awkward = {"k y": "a&b=c %20+é"}
    first = server.create(metadata=awkward)
    time.sleep(1.1)  # the SDK may send whole seconds
    between = datetime.now(UTC).replace(microsecond=0)
    a, b, c = (s.sandbox_id for s in (first, server.create(), server.create(metadata={"k y": "other"})))
    first.pause()
    assert ids() == [c, b, a]
    assert ids(order="asc") == [a, b, c]
    assert ids(metadata=awkward) == [a]
    assert ids(state=[SandboxState.RUNNING]) == [c, b]
    assert ids(started_after=between) == [c, b]
    assert (ids(template="base"), ids(template="unknown")) == ([c, b, a], [])
    assert [s["sandboxID"] for s in server.request("GET", "/sandboxes").body] == [c, b]


def test_snapshots_are_templates(server):
    source = server.create(envs={"FROM": "source"})
    source.files.write("version", "1")
    snapshot = source.create_snapshot(name="checkpoint")
    source.files.write("version", "2")
    assert (snapshot.snapshot_id, snapshot.names) == ("default/checkpoint:default", ["default/checkpoint:default"])
    assert [s.snapshot_id for s in source.list_snapshots().next_items()] == [snapshot.snapshot_id]

    copy = server.create("checkpoint", envs={"ALSO": "mine"})
    assert sh(copy, "echo $(cat version) $FROM $ALSO") == "1 source mine"
    with pytest.raises(SandboxException, match="in use"):
        Sandbox.delete_snapshot(snapshot.snapshot_id, **server.options)
    copy.kill()
    assert Sandbox.delete_snapshot(snapshot.snapshot_id, **server.options) is True
    assert Sandbox.delete_snapshot(snapshot.snapshot_id, **server.options) is False


def test_first_version_of_create_and_connect(server):
    created = server.request("POST", "/sandboxes", {"templateID": "base", "secure": True})
    assert created.status == 201
    path = f"/sandboxes/{created.body['sandboxID']}"
    info = server.request("GET", path).body
    assert datetime.fromisoformat(info["endAt"]) - datetime.fromisoformat(info["startedAt"]) == timedelta(seconds=15)
    assert server.request("POST", f"{path}/connect", {"timeout": 300}).status == 200
    assert server.request("POST", f"{path}/pause").status == 204
    resumed = server.request("POST", f"{path}/connect", {"timeout": 300})
    assert (resumed.status, resumed.body) == (201, created.body)
