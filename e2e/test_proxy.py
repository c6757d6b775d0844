"""Traffic into sandboxes: their own ports, signed URLs, and waking on a request."""

import contextlib
import http.client
import select
import socket
import time
import urllib.parse

import pytest
from e2b import SandboxState, TimeoutException
from harness import PATIENCE, eventually, fork, sh, spawn, upload_program
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect


def start_web(sandbox, address="0.0.0.0", port=8080, pem=""):
    spawn(sandbox, f"exec {upload_program(sandbox, 'web.py')} {address} {port} {pem}")
    sh(sandbox, f"until ss -Hltn | grep -q :{port}; do sleep 0.2; done")


def visit(server, sandbox, port=8080, path="/", **headers):
    return server.request("GET", path, headers={"Host": sandbox.get_host(port), **headers})


def websocket(server, sandbox, port):
    api = urllib.parse.urlsplit(server.env["E2B_API_URL"])
    sock = socket.create_connection((api.hostname, api.port))
    return connect(
        f"ws://{sandbox.get_host(port)}/", sock=sock, open_timeout=PATIENCE, close_timeout=0, ping_interval=None
    )


@pytest.mark.firecracker
@pytest.mark.parametrize("address", ["0.0.0.0", "127.0.0.1"])
def test_a_web_server_is_reachable_after_a_pause_and_in_each_fork(server, sandbox, address):
    def talk(ws, text):
        ws.send(text)
        return ws.recv(PATIENCE)

    start_web(sandbox, address)
    seen = visit(server, sandbox, path="/a%2Fb?x=1;y", **{"X-API-Key": "the app's own"}).body
    assert (seen["served"], seen["path"], seen["headers"]["x-api-key"]) == (1, "/a%2Fb?x=1;y", "the app's own")
    assert seen["headers"]["host"] == sandbox.get_host(8080)
    by_header = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8080"}
    assert server.request("GET", "/health", headers=by_header).body["served"] == 2

    with websocket(server, sandbox, 8080) as ws:
        assert talk(ws, "before") == "2 before"
        sandbox.pause()
        with pytest.raises(ConnectionClosed):
            ws.recv(PATIENCE)
    sandbox.connect()
    with websocket(server, sandbox, 8080) as ws:
        assert talk(ws, "resumed") == "2 resumed"
        for child in fork(sandbox, 2):
            assert visit(server, child).body["served"] == 3
            with websocket(server, child, 8080) as own:
                assert talk(own, "child") == "3 child"
        assert talk(ws, "still open") == "2 still open"


def test_the_proxys_own_errors(server, sandbox):
    name = sandbox.sandbox_id
    closed = {"sandboxId": name, "message": "The sandbox is running but port is not open", "code": 502, "port": 9}
    assert visit(server, sandbox, 9).body == closed
    assert visit(server, sandbox, 99999).status == 400
    sandbox.kill()
    assert visit(server, sandbox).body == {"sandboxId": name, "message": "The sandbox was not found", "code": 502}
    page = server.request("GET", "/", headers={"E2b-Sandbox-Id": "<script>", "Accept": "text/html,*/*"})
    assert (page.status, b"was not found" in page.body, b"<script>" in page.body) == (502, True, False)


def test_private_ports_masked_hosts_tls_and_hidden_loopback(server):
    network = {"mask_request_host": "app:${PORT}", "expose_localhost_ports": False, "https_ports": [8443]}
    sandbox = server.create(network={"allow_public_traffic": False, **network})
    sh(sandbox, "openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -keyout key -out cert; cat key cert >pem")
    start_web(sandbox, port=8443, pem="pem")
    start_web(sandbox, "127.0.0.1")
    proof = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}

    assert visit(server, sandbox, 8443).status == 403
    headers = visit(server, sandbox, 8443, **proof).body["headers"]
    assert (headers["host"], headers["x-forwarded-host"]) == ("app:8443", sandbox.get_host(8443))
    assert sandbox.traffic_access_token not in str(headers)
    assert visit(server, sandbox, 8080, **proof).status == 502
    (child,) = fork(sandbox, 1)
    assert visit(server, child, 8443, **proof).status == 403
    assert visit(server, child, 8443, **{"E2B-Traffic-Access-Token": child.traffic_access_token}).status == 200


def test_signed_urls(server, sandbox):
    def call(method, url, body=None):
        path = url.removeprefix(server.env["E2B_SANDBOX_URL"])
        return server.request(method, path, body, {"Content-Type": "application/octet-stream", "Origin": "http://page"})

    server.create()  # the URL does not say which of the two it means
    assert call("POST", sandbox.upload_url("a b", use_signature_expiration=600), b"signed").status == 200
    url = sandbox.download_url("a b")
    reply = call("GET", url)
    assert (reply.body, reply.headers["Access-Control-Allow-Origin"]) == (b"signed", "*")
    assert call("OPTIONS", url).status == 204
    for method, forged in (("POST", url), ("GET", url.replace("path=a", "path=b")), ("GET", url + "&username=root")):
        assert call(method, forged).status == 401
    expired = call("GET", sandbox.download_url("a b", use_signature_expiration=-10))
    assert expired.body == {"code": 401, "message": "signature is already expired"}


def test_traffic_wakes_a_sandbox_but_only_with_the_right_token(server):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = server.create(lifecycle=lifecycle, network={"allow_public_traffic": False}, timeout=1000)
    start_web(sandbox)
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED, "the deadline pauses it")

    assert visit(server, sandbox).status == 403
    assert visit(server, sandbox, 49983, "/envs").status == 401
    assert visit(server, sandbox, 49983, "/health").status == 502
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert visit(server, sandbox, **{"E2B-Traffic-Access-Token": sandbox.traffic_access_token}).body["served"] == 1
    info = sandbox.get_info()
    assert (info.end_at - info.started_at).total_seconds() == 1000

    sandbox.pause()
    assert sh(sandbox, "echo awake") == "awake"
    sandbox.pause(mode="filesystem")
    assert not sandbox.is_running()


def test_a_connection_outlasts_answers_that_come_before_the_body_is_read(server, sandbox):
    api = urllib.parse.urlsplit(server.env["E2B_API_URL"])
    target = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    with contextlib.closing(http.client.HTTPConnection(api.hostname, api.port, timeout=PATIENCE)) as connection:
        for port, status in (("9", 502), ("49983", 404)):
            connection.request("POST", "/nothing", headers={**target, "E2b-Sandbox-Port": port, "Content-Length": "4"})
            select.select([connection.sock], [], [], 2)  # the agent itself waits for the body
            connection.send(b"late")
            with connection.getresponse() as response:
                assert (response.status, bool(response.read())) == (status, True)
            time.sleep(0.1)  # the panic came between two requests


@pytest.mark.slow
def test_a_pause_after_a_client_has_given_up_on_a_guest_without_a_network(server, sandbox):
    spawn(sandbox, "sleep 0.5; sudo ip link set eth0 down")

    def gives_up():
        try:
            sandbox.commands.run("true", timeout=1, request_timeout=1)
        except TimeoutException:
            return True
        return False

    for _ in range(3):  # the first uses up the connection that the proxy had kept
        eventually(gives_up, "the guest cannot be reached")
    assert sandbox.pause()
    assert not sandbox.is_running()
