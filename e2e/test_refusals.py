"""What the server refuses, in which words, and that a refusal leaves nothing behind."""

import os
from pathlib import Path

import pytest
from e2b import AuthenticationException, RateLimitException, SandboxException, ServiceBusyException
from harness import MIB, count, eventually, own_server, sh


def expect_error(reply, status, words):
    assert (reply.status, reply.body["code"]) == (status, status), reply.body
    assert words in reply.body["message"]


def footprint(server):
    """Everything that a sandbox takes up, less the idle slots."""
    server.cli("gc")
    status = server.status()
    busy = [slot for slot in (server.data_dir.parent / "run" / "vms").glob("*/disk")]
    return status["running"], status["paused"], status["store"]["snapshots"], sorted(server.layers()), busy


@pytest.fixture
def unchanged(server, sandbox):
    """A running sandbox, and a check that the test adds nothing to the server."""
    eventually(lambda: len(footprint(server)[-1]) == 1, "earlier sandboxes are cleared away")
    before = footprint(server)
    yield sandbox
    eventually(lambda: footprint(server) == before, "nothing is left behind")


def test_no_key_and_wrong_key(server):
    assert server.request("GET", "/health", headers={}).status == 204
    expect_error(server.request("GET", "/v2/sandboxes", headers={}), 401, "X-API-Key")
    with pytest.raises(AuthenticationException):
        server.create(api_key="e2b_" + "0" * 40)
    # A key is not enough for the local socket's routes.
    expect_error(server.request("POST", "/admin/v1/vmm"), 404, "no route")


def test_keys_are_stored_hashed(server):
    key = server.env["E2B_API_KEY"].removeprefix("e2b_").encode()
    assert key not in (server.data_dir / "records.db").read_bytes()
    assert key not in Path(os.environ["AGENTENV_LOG"]).read_bytes()


@pytest.mark.parametrize("path", ["/files?path=/etc/passwd", "/envs", "/process.Process/List", "/health/../envs"])
def test_the_agent_needs_the_sandboxes_own_token(server, sandbox, path):
    other = server.request("GET", f"/sandboxes/{server.create().sandbox_id}").body["envdAccessToken"]
    target = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49983"}
    for method in ("GET", "POST"):
        for proof in ({}, {"X-Access-Token": other}, {"X-API-Key": server.env["E2B_API_KEY"]}):
            expect_error(server.request(method, path, headers=target | proof), 401, "access token")
    assert server.request("GET", "/health", headers=target).status == 204


def test_the_handshake_is_out_of_every_clients_reach(server, sandbox):
    token = server.request("GET", f"/sandboxes/{sandbox.sandbox_id}").body["envdAccessToken"]
    for port, status in (("49982", 502), ("49983", 404)):
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": port, "X-Access-Token": token}
        assert server.request("POST", "/v1/freeze", {"token": "x"}, headers).status == status
    # From inside, the agent would be a way to become root.
    script = "for url in {127.0.0.1,169.254.77.2}:{49982,49983}; do curl -s -w '%{http_code} ' $url/envs; done; true"
    assert sh(sandbox, script) == "000 000 000 000"


def test_requests_with_very_many_tags_leave_nothing_in_memory(server):
    tags = [f"tag-{n}" for n in range(60_000)]
    before = server.call("admin", "/v1/heap", {})
    for n in range(count(10, 100)):
        for method, path in (("POST", "/v3/templates"), ("POST", "/templates/tags"), ("DELETE", "/templates/tags")):
            name = f"tagged-{n}"
            reply = server.request(method, path, {"name": name, "target": name, "tags": tags})
            expect_error(reply, 400, "there are 60000, and one request can have 256")
    assert server.call("admin", "/v1/heap", {}) < before + 4 * MIB


def test_operations_in_the_wrong_state(server, unchanged):
    paused = server.create()
    paused.pause()
    for route, status in (("pause", 409), ("fork", 409), ("timeout", 404), ("snapshots", 404)):
        expect_error(
            server.request("POST", f"/sandboxes/{paused.sandbox_id}/{route}", {"timeout": 5}), status, "paused"
        )
    assert paused.pause() is False
    reply = server.request("GET", "/health", headers={"E2b-Sandbox-Id": paused.sandbox_id})
    assert reply.body == {"sandboxId": paused.sandbox_id, "message": "The sandbox was not found", "code": 502}
    resize = server.request("POST", f"/v2/sandboxes/{paused.sandbox_id}/connect", {"memoryMB": 1024})
    expect_error(resize, 400, "has no maxMemoryMB")
    assert paused.kill()


@pytest.mark.slow
def test_a_full_host():
    with own_server("limits.max_running = 2") as server:
        empty = footprint(server)
        first = server.create()
        fitted, *refused = sorted(first.fork(count=3), key=lambda child: isinstance(child, Exception))
        assert sh(fitted, "echo room") == "room"
        assert [type(refusal) for refusal in refused] == [RateLimitException] * 2
        reply = server.request("POST", "/v2/sandboxes", {"templateID": "base"})
        expect_error(reply, 429, "maximum number of concurrent")
        assert reply.headers["Retry-After"] == "1"

        first.pause()
        third = server.create()
        expect_error(server.request("POST", f"/v2/sandboxes/{first.sandbox_id}/connect"), 429, "limits.max_running")
        third.kill()
        assert sh(first.connect(), "echo back") == "back"
        server.kill_all()
        eventually(lambda: footprint(server) == empty, "nothing is left behind")


def test_before_setup():
    with own_server(set_up=False) as server:
        expect_error(server.request("POST", "/v2/sandboxes", {"templateID": "base"}), 503, "run agentenv setup")
        with pytest.raises((ServiceBusyException, SandboxException), match="agentenv setup"):
            server.create()
        assert "run agentenv setup" in server.run("doctor").stdout
        assert "--download" in server.run("setup", "--from", "/nowhere").stderr
