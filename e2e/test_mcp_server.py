"""agentenv mcp, driven by the MCP project's client for Python."""

import asyncio
import base64
import contextlib
import json
import signal
import subprocess

import pytest
from harness import PATIENCE, eventually, sh
from mcp import Client, StdioServerParameters

pytestmark = pytest.mark.frameworks

# It counts in a variable, so only a copy of its memory can go on from the same number.
COUNTER = """
mkfifo /tmp/ask /tmp/answer
nohup bash -c 'n=0; while read </tmp/ask; do echo $((++n)) >/tmp/answer; done' >/dev/null 2>&1 &
"""
COUNT = "echo >/tmp/ask; cat /tmp/answer"
SLEEPERS = "cat /proc/[0-9]*/comm 2>/dev/null | grep -cx sleep; true"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


class Agent:
    def __init__(self, client):
        self.client = client

    async def call(self, tool, sandbox=None, **arguments):
        result = await self.client.call_tool(tool, {**arguments, **({"sandbox_id": sandbox} if sandbox else {})})
        assert not result.is_error, result.content[0].text
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def refusal(self, tool, sandbox, **arguments):
        result = await self.client.call_tool(tool, {"sandbox_id": sandbox, **arguments})
        assert result.is_error, result
        return result.content[0].text

    async def create(self):
        return (await self.call("create_sandbox"))["sandbox_id"]

    async def sh(self, sandbox, command):
        result = await self.call("run", sandbox, command=command, timeout_seconds=PATIENCE)
        assert result["exit_code"] == 0, result
        return result["stdout"].strip()

    async def until(self, sandbox, command, output):
        async with asyncio.timeout(PATIENCE):
            while await self.sh(sandbox, command) != output:
                await asyncio.sleep(0.1)


def drive(server, scenario, *flags, mode="auto"):
    async def connected():
        program = StdioServerParameters(command="agentenv", args=["mcp", *flags], env=server.env)
        async with Client(program, mode=mode) as client:
            return await scenario(Agent(client))

    return asyncio.run(connected())


def test_fork_diff_and_rollback(server):
    async def scenario(agent):
        source = await agent.create()
        await agent.call("write_file", source, path="app/main.py", content="one\ntwo\n")
        await agent.sh(source, f"echo old >app/old.txt; {COUNTER}")
        assert await agent.sh(source, COUNT) == "1"
        saved = (await agent.call("checkpoint", source, note="before"))["checkpoint_id"]

        left, right = (await agent.call("fork", source, count=2))["sandbox_ids"]
        await agent.sh(left, "sed -i s/two/three/ app/main.py; rm app/old.txt; echo new >app/new.txt")
        assert [await agent.sh(each, COUNT) for each in (left, left, right)] == ["2", "3", "2"]

        for against in ({}, {"against": saved}, {"against": right}):
            changes = (await agent.call("diff", left, path="/home/user/app", patch=True, **against))["items"]
            assert [(c["change"], c["path"].removeprefix("/home/user/app/")) for c in changes] == [
                ("changed", "main.py"),
                ("added", "new.txt"),
                ("deleted", "old.txt"),
            ]
            assert " one\n-two\n+three\n" in changes[0]["patch"]

        await agent.call("rollback", left, checkpoint_id=saved)
        assert (await agent.call("read_file", left, path="app/main.py"))["content"] == "one\ntwo\n"
        assert await agent.sh(left, COUNT) == "2"
        assert (await agent.call("diff", left, against=saved, path="/home/user/app"))["items"] == []

        entries = (await agent.call("history", left, output=True))["entries"]
        assert (entries[0]["kind"], entries[0]["inherited_from"]) == ("write", source)
        assert [(e["kind"], e.get("output")) for e in entries[-2:]] == [("rollback", None), ("command", "2\n")]

        await agent.call("kill_sandbox", right)
        assert {s["sandbox_id"] for s in (await agent.call("list_sandboxes"))["items"]} == {source, left}

    drive(server, scenario)
    assert (server.listed(), server.request("GET", "/snapshots").body) == ({}, [])


def test_a_timeout_and_a_cancellation_stop_the_command(server):
    async def scenario(agent):
        sandbox = await agent.create()
        command = "echo begun; setsid sleep 900 & sleep 900"
        result = await agent.call("run", sandbox, command=command, timeout_seconds=10)
        assert (result["timed_out"], result["stdout"], "exit_code" in result) == (True, "begun\n", False)
        await agent.until(sandbox, SLEEPERS, "0")

        call = asyncio.create_task(agent.call("run", sandbox, command="sleep 900 | sleep 900", timeout_seconds=900))
        await agent.until(sandbox, SLEEPERS, "2")
        call.cancel()
        await agent.until(sandbox, SLEEPERS, "0")

        assert "signal: killed" in (await agent.call("run", sandbox, command="kill -9 $$"))["note"]
        assert "Check cwd" in await agent.refusal("run", sandbox, command="true", cwd="/nowhere")

    drive(server, scenario, mode="legacy")


def test_long_and_binary_data(server):
    async def scenario(agent):
        sandbox = await agent.create()
        result = await agent.call("run", sandbox, command="seq 200000 | tee numbers; echo oops >&2; exit 3")
        assert (result["exit_code"], result["stderr"]) == (3, "oops\n")
        assert (result["stdout"][:4], result["stdout"][-7:]) == ("1\n2\n", "200000\n")
        assert len(result["stdout"]) < 4200

        numbers = "".join(f"{n + 1}\n" for n in range(200000))
        part = await agent.call("read_file", sandbox, path="numbers", offset=1_000_000)
        assert part == {"content": numbers[1_000_000:1_004_096], "size": len(numbers), "next_offset": 1_004_096}
        assert "smaller offset" in await agent.refusal("read_file", sandbox, path="numbers", offset=len(numbers))
        assert (await agent.call("read_file", sandbox, path="/proc/version", offset=6, length=7))[
            "content"
        ] == "version"
        assert (await agent.call("read_file", sandbox, path="/dev/zero", encoding="base64"))["next_offset"] == 3072

        encoded = base64.b64encode(PNG).decode()
        written = await agent.call("write_file", sandbox, path="a b.png", content=encoded, encoding="base64")
        assert written == {"path": "/home/user/a b.png", "size": len(PNG)}
        assert await agent.sh(sandbox, "stat -c %U 'a b.png'") == "user"
        assert "base64 or image" in await agent.refusal("read_file", sandbox, path="a b.png")
        shown = await agent.client.call_tool(
            "read_file", {"sandbox_id": sandbox, "path": "a b.png", "encoding": "image"}
        )
        assert (shown.content[1].mime_type, shown.content[1].data) == ("image/png", encoded)

        await agent.call("write_file", sandbox, path="empty", content="")
        assert await agent.call("read_file", sandbox, path="empty") == {"content": "", "size": 0}
        for path in ("missing", "/etc"):
            assert "ls -la" in await agent.refusal("read_file", sandbox, path=path)
        assert "Leave user out" in await agent.refusal("write_file", sandbox, path="x", content="", user="nobody2")
        assert "in parts" in await agent.refusal("write_file", sandbox, path="x", content="x" * (17 << 20))

    drive(server, scenario, "--max-output", "4096")


def test_kept_sandboxes_and_those_of_others(server, sandbox):
    sh(sandbox, "echo theirs >file")
    sandbox.pause()

    async def first(agent):
        assert "no such sandbox" in await agent.refusal("read_file", sandbox.sandbox_id, path="file")
        kept = await agent.create()
        await agent.sh(kept, COUNTER + COUNT)
        return kept

    kept = drive(server, first, "--keep", "project")
    server.cli("pause", kept)

    async def second(agent):
        await agent.call("checkpoint", kept)
        (child,) = (await agent.call("fork", kept))["sandbox_ids"]
        assert server.listed()[kept]["state"] == "paused"
        assert [await agent.sh(each, COUNT) for each in (kept, child)] == ["2", "2"]
        await agent.call("kill_sandbox", child)

    async def third(agent):
        assert (await agent.call("read_file", sandbox.sandbox_id, path="file"))["content"] == "theirs\n"

    drive(server, second, "--keep", "project")
    drive(server, third, "--all")
    assert {id: s["state"] for id, s in server.listed().items()} == {kept: "running", sandbox.sandbox_id: "paused"}


@pytest.mark.parametrize("farewell", [signal.SIGTERM, signal.SIGHUP, "dies"])
def test_a_client_that_leaves_during_a_command_leaves_nothing(server, farewell):
    pipe = subprocess.PIPE
    with subprocess.Popen(["agentenv", "mcp"], env=server.env, stdin=pipe, stdout=pipe, text=True) as process:

        def send(method, number=None, **params):
            message = {"jsonrpc": "2.0", "method": method, "params": params, **({"id": number} if number else {})}
            print(json.dumps(message), file=process.stdin, flush=True)

        send("initialize", 1, protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "t", "version": "1"})
        assert json.loads(process.stdout.readline())["id"] == 1
        send("notifications/initialized")
        send("tools/call", 2, name="create_sandbox")
        sandbox = json.loads(process.stdout.readline())["result"]["structuredContent"]["sandbox_id"]
        send("tools/call", 3, name="run", arguments={"sandbox_id": sandbox, "command": "sleep 50"})
        eventually(lambda: server.request("GET", f"/sandboxes/{sandbox}/commands").body, "the command runs")
        if farewell == "dies":
            process.stdout.close()
            send("ping", 4)  # whose answer meets a broken pipe
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
        else:
            process.send_signal(farewell)
            assert all(json.loads(line)["jsonrpc"] == "2.0" for line in process.stdout)
        assert process.wait(30) == 0
    assert server.listed() == {}
