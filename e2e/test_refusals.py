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


BAD_CREATES = [
    (b'{"templateID": ', 400, "not valid JSON"),
    (b'{"templateID": "base"} trailing', 400, "not valid JSON"),
    (b"[]", 400, "must be an object"),
    (b"", 400, "templateID is required"),
    (b'{"metadata": {"a": "' + b"x" * (1 << 20) + b'"}}', 413, "larger than"),
    ({"templateID": "nope"}, 404, "does not exist"),
    ({"templateID": "base:nope"}, 404, "does not exist"),
    ({"templateID": "../../etc"}, 404, "does not exist"),
    ({"timeout": "soon"}, 400, "timeout must be a whole number"),
    ({"timeout": 0}, 400, "timeout must be from 1"),
    ({"timeout": 1 << 62}, 400, "timeout must be from 1"),
    ({"timeout": 1 << 63}, 400, "timeout is out of range"),
    ({"network": {"httpsPorts": [70000]}}, 400, "from 1 to 65535, not 70000"),
    ({"network": {"httpsPorts": [49983]}}, 400, "the agent's port"),
    ({"metadata": {"a": 1}}, 400, "must be a string"),
    ({"metadata": {"a": "x" * 70_000}}, 400, "the limit is"),
    ({"envVars": {"A=B": "c"}}, 400, "cannot be set"),
    ({"envVars": {"A": "x" * 140_000}}, 400, "more than"),
    ({"cpuCount": 70}, 400, "number of CPUs 70"),
    ({"metadata": {"agentenv.memory_mib": "lots"}}, 400, "whole number"),
    ({"templateID": "registry.example/UPPER"}, 400, "not an image reference"),
    ({"autoPauseMemory": False}, 400, "needs autoPause"),
    ({"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}}, 400, "rules out autoResume"),
    ({"pausedRetentionSeconds": 60}, 400, "from 1 hour"),
    ({"network": {"allowOut": ["stand-in.test"]}}, 400, "unless denyOut has"),
    ({"network": {"maskRequestHost": "a b\r\nX: y"}}, 400, "must be a host name"),
    ({"network": {"rules": {"stand-in.test": []}}}, 400, "does not support network.rules"),
    ({"network": {"egressProxy": {"address": "stand-in.test:1"}}}, 400, "does not support network.egressProxy"),
    ({"iam": {"tokens": {"A": {}}}}, 400, "does not support iam"),
    ({"volumeMounts": [{"name": "v", "path": "/v"}]}, 400, "volumeMounts"),
    ({"mcp": {}}, 400, "mcp"),
]


@pytest.mark.parametrize("timeout", [-1, (1 << 63) - 1])
def test_every_route_has_the_same_rule_for_a_timeout(server, unchanged, timeout):
    own = [f"/sandboxes/{unchanged.sandbox_id}/{route}" for route in ("connect", "timeout", "fork", "rollback")]
    for path in ("/sandboxes", "/v2/sandboxes", "/v2" + own[0], *own):
        reply = server.request("POST", path, {"templateID": "base", "timeout": timeout})
        expect_error(reply, 400, f"timeout must be from 1 to 2592000 seconds, not {timeout}")


def test_an_error_names_a_field_as_the_client_does(server):
    for body, name in (
        ({"cpuCount": "2"}, "cpuCount"),
        ({"pausedRetentionSeconds": []}, "pausedRetentionSeconds"),
        ({"network": {"allowOut": 1}}, "network.allowOut"),
    ):
        assert server.request("POST", "/sandboxes", body).body["message"].startswith(f"{name} must be")


def test_requests_with_very_many_tags_leave_nothing_in_memory(server):
    tags = [f"tag-{n}" for n in range(60_000)]
    before = server.call("admin", "/v1/heap", {})
    for n in range(count(10, 100)):
        for method, path in (("POST", "/v3/templates"), ("POST", "/templates/tags"), ("DELETE", "/templates/tags")):
            name = f"tagged-{n}"
            reply = server.request(method, path, {"name": name, "target": name, "tags": tags})
            expect_error(reply, 400, "there are 60000, and one request can have 256")
    assert server.call("admin", "/v1/heap", {}) < before + 4 * MIB


def test_bad_requests(server, unchanged):
    for body, status, words in BAD_CREATES:
        body = body if isinstance(body, bytes) else {"templateID": "base"} | body
        expect_error(server.request("POST", "/v2/sandboxes", body), status, words)
    path = f"/sandboxes/{unchanged.sandbox_id}"
    for route in ("connect", "timeout", "pause", "fork", "snapshots"):
        expect_error(server.request("POST", f"{path}/{route}", b"{oops"), 400, "not valid JSON")
        expect_error(server.request("POST", f"/sandboxes/nosuchsandbox/{route}", {"timeout": 5}), 404, "not found")
    for children in (0, 257):
        expect_error(server.request("POST", f"{path}/fork", {"count": children}), 400, "from 1 to 256")
    expect_error(server.request("POST", f"{path}/snapshots", {"name": "no spaces"}), 400, "invalid name")
    for query in ("limit=0", "limit=101", "state=sleepy", "order=up", "nextToken=%21", "startedAfter=noon"):
        expect_error(server.request("GET", f"/v2/sandboxes?{query}"), 400, query.split("=")[0])
    for route, feature in (("/volumes", "volumes"), ("/secrets", "secrets")):
        expect_error(server.request("POST", route, {"name": "x"}), 501, f"does not support {feature}")
    expect_error(server.request("PUT", f"{path}/network", {"allowPublicTraffic": False}), 400, "allowPublicTraffic")
    expect_error(server.request("PATCH", path), 405, "PATCH")
    assert sh(unchanged, "echo fine") == "fine"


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
    expect_error(resize, 400, "does not support resizing")
    assert paused.kill()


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


@pytest.mark.parametrize("resource", ["memory", "disk"])
def test_a_host_short_of_a_resource(resource):
    with own_server(f"limits.min_free_{resource}_mib = 1000000000") as server:
        expect_error(server.request("POST", "/v2/sandboxes", {"templateID": "base"}), 429, f"for its {resource}")


def test_before_setup():
    with own_server(set_up=False) as server:
        expect_error(server.request("POST", "/v2/sandboxes", {"templateID": "base"}), 503, "run agentenv setup")
        with pytest.raises((ServiceBusyException, SandboxException), match="agentenv setup"):
            server.create()
        assert "run agentenv setup" in server.run("doctor").stdout
        assert "--download" in server.run("setup", "--from", "/nowhere").stderr
