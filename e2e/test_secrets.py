"""Header rules, identity tokens and egress proxies, against a stand-in API that demands a key."""

import contextlib
import io
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import urllib.request
import zipfile
from pathlib import Path

import certifi
import jwt
import pytest
import websockets
from e2b import Secret
from harness import Server, eventually, fork, sh, spawn
from images import Image, layer
from internet import CLOSED, HOST, OTHER, PUBLIC, stand_in_internet

API = "api.stand-in.test"
NOTHING = ["0.0.0.0/0"]


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return tmp_path_factory.mktemp("internet") / "stand-in.pem"


@pytest.fixture(scope="module", autouse=True)
def outside(pem):
    if "TEST_CLUSTER" in os.environ:
        pytest.skip("it changes the settings of one host")
    with (
        stand_in_internet(pem.parent) as there,
        Server(dict(os.environ)).settings(f'secrets.upstream_ca_file = "{pem}"'),
    ):
        yield there


@pytest.fixture
def key():
    """The value of the secret api."""
    value = "sk-" + secrets.token_hex(16)
    Secret.create("api", value)
    yield value
    Secret.destroy("api")


def rules(host=API, value="Bearer ${e2b.secrets.api}"):
    return {host: [{"transform": {"headers": {"Authorization": value}}}]}


def last_call():
    """The host, the path and the key of the last call that the API has had. The guest is not told of those."""
    with urllib.request.urlopen(f"http://{PUBLIC}:8080/seen") as answer:
        return [line for line in answer.read().split(b"\n") if b" /api" in line][-1].decode().strip()


def curl(sandbox, arguments):
    return sh(sandbox, f"curl -sS -m 30 {arguments} 2>&1 || true")


@pytest.mark.firecracker
def test_a_guest_uses_a_key_that_it_never_has(server, key):
    marker = "marker-" + secrets.token_hex(16)
    sandbox = server.create(network={"rules": rules()}, envs={"MARKER": marker})
    for version in ("1.1", "2"):
        assert curl(sandbox, f"--http{version} -w %{{http_version}} https://{API}/api").split() == ["welcome", version]
        assert last_call() == f"{API} /api Bearer {key}"

    # A rotation takes effect on the next request, also in a fork and after a resume.
    (child,) = fork(sandbox, 1)
    child.pause()
    rotated = "sk-" + secrets.token_hex(16)
    assert server.run("secret", "set", "api", typed=rotated + "\r\n").stdout == "${e2b.secrets.api}\n"
    assert curl(child.connect(), f"https://{API}/api/child") == "welcome"
    assert last_call() == f"{API} /api/child Bearer {rotated}"

    def found(text):
        command = ["grep", "-rlaF", "-D", "skip", text, server.data_dir, os.environ["AGENTENV_LOG"]]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    sandbox.pause()
    child.pause()
    assert "snapshots/layers" in found(marker)
    assert found(key) == found(rotated) == ""
    paths = ["/secrets", "/secrets/api", f"/sandboxes/{child.sandbox_id}", f"/sandboxes/{child.sandbox_id}/logs"]
    replies = str([server.request("GET", path).body for path in paths]) + server.cli("secret", "ls")
    assert "${e2b.secrets.api}" in replies
    assert "sk-" not in replies
    assert server.cli("fsck").startswith("0 damaged")

    # The process that reads the guest's requests is not root.
    assert "\nUid:\t0\t" not in Path(f"/proc/{server.pid_of('egress')}/status").read_text()


@pytest.mark.slow
def test_the_header_goes_nowhere_else(server, key, pem):
    sandbox = server.create(
        network={"rules": {**rules(), **rules("*.elsewhere.test"), **rules("private.stand-in.test")}}
    )
    sandbox.files.write("/tmp/public.pem", pem.read_text() + sh(sandbox, "cat $SSL_CERT_FILE"))

    # Other names are not decrypted: the guest sees the upstream's own certificate.
    assert "self-signed" in curl(sandbox, "https://other.stand-in.test/api")
    assert (
        curl(sandbox, f"--cacert /tmp/public.pem -L https://{API}/api/go/https://other.stand-in.test/api") == "refused"
    )
    assert last_call() == "other.stand-in.test /api"
    assert curl(sandbox, f"-L https://{API}/api/go/http://{API}/api/clear") == "refused"
    assert curl(sandbox, f"http://{API}:443/api") != "welcome"

    assert "for another host" in curl(sandbox, f"-H 'Host: other.stand-in.test' https://{API}/api")
    assert "certificate is valid for" in curl(sandbox, "https://a.elsewhere.test/api")
    assert curl(sandbox, "https://private.stand-in.test/api").startswith("curl:")

    server.cli("team", "create", "strangers")
    try:
        theirs = server.cli("key", "create", "--team", "strangers")
        stranger = server.create(network={"rules": rules()}, api_key=theirs)
        assert 'secret "api" was not found' in curl(stranger, f"https://{API}/api")
    finally:
        server.cli("team", "rm", "strangers")
    assert last_call() == f"{API} /api/clear"


@pytest.mark.slow
def test_rules_follow_updates_and_outlast_the_services(server, sandbox, key):
    sandbox.update_network({"rules": rules(), "deny_out": NOTHING, "allow_out": ["other.stand-in.test"]})
    assert curl(sandbox, f"--resolve {API}:443:{PUBLIC} https://{API}/api").startswith(
        "curl:"
    )  # a rule grants no access
    sandbox.update_network({"rules": rules(), "deny_out": NOTHING, "allow_out": [API]})
    assert curl(sandbox, f"https://{API}/api") == "welcome"

    # An answer arrives as it is sent.
    spawn(sandbox, f"curl -sN https://{API}/endless >/tmp/stream; touch /tmp/cut")
    sh(sandbox, "until grep -qs more /tmp/stream; do sleep 0.2; done")
    os.kill(server.pid_of("egress"), signal.SIGKILL)
    sh(sandbox, "until [ -e /tmp/cut ]; do sleep 0.2; done")
    eventually(lambda: curl(sandbox, f"https://{API}/api") == "welcome", "the egress service is back")
    server.crash()
    eventually(lambda: curl(sandbox, f"https://{API}/api") == "welcome", "the relay is back")

    sandbox.update_network({})
    assert curl(sandbox, f"-k https://{API}/api") == "refused"


def zipped(*packages):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for folder in (Path(package.__file__).parent for package in packages):
            for path in folder.rglob("*.py"):
                archive.write(path, path.relative_to(folder.parent))
    return data.getvalue()


@pytest.mark.slow
def test_python_git_and_websockets_need_no_set_up(server, key):
    sandbox = server.create(network={"rules": rules()})
    sandbox.files.write("/tmp/libraries.zip", zipped(websockets))
    script = f"""
import urllib.request
from pip._vendor import requests
from websockets.sync.client import connect
print(urllib.request.urlopen("https://{API}/api").read().decode(), requests.get("https://{API}/api").text)
print(connect("wss://{API}/api/socket", open_timeout=60).recv())
"""
    sandbox.files.write("/tmp/call.py", script)
    assert sh(sandbox, "PYTHONPATH=/tmp/libraries.zip python3 /tmp/call.py").split() == ["welcome"] * 3
    sh(sandbox, f"git ls-remote https://{API}/api/repository || true")
    assert last_call().startswith(f"{API} /api/repository/")
    assert last_call().endswith(key)


GO_CLIENT = """package main
import ("io"; "net/http"; "os")
func main() { r, err := http.Get(os.Args[1]); if err != nil { panic(err) }; io.Copy(os.Stdout, r.Body) }
"""


@pytest.mark.slow
def test_node_and_go_need_no_set_up_in_an_image_without_certificates(server, key, registry, tmp_path):
    (tmp_path / "main.go").write_text(GO_CLIENT)
    subprocess.run(
        ["go", "build", "-o", "get", "main.go"], cwd=tmp_path, env={**os.environ, "CGO_ENABLED": "0"}, check=True
    )
    node = os.path.realpath(shutil.which("node"))
    libraries = [word for word in subprocess.check_output(["ldd", node], text=True).split() if word.startswith("/")]
    files = [(os.path.normpath(path), Path(path).read_bytes(), {}) for path in [node, *libraries]]
    image = Image(layer(("bin/get", (tmp_path / "get").read_bytes(), {}), *files))
    sandbox = server.create(image.push(registry.address, "tests/clients"), network={"rules": rules()})

    fetch = f"fetch('https://{API}/api').then(r => r.text()).then(console.log)"
    for _ in ("with its memory", "from its disk"):
        assert sh(sandbox, f'get https://{API}/api; {node} -e "{fetch}"').split() == ["welcome"] * 2
        sandbox.pause(keep_memory=False)
        sandbox.connect()
    # The public CAs came with ours, or every other site would fail.
    assert int(sh(sandbox, "grep -c BEGIN $SSL_CERT_FILE")) > Path(certifi.where()).read_text().count("BEGIN") / 2


@pytest.mark.slow
def test_a_token_names_its_sandbox_and_verifies_with_the_published_keys(server):
    iam = {"tokens": {"cloud": Secret.iam_token(audience="sts.test", token_type="JWT-SVID")}}
    source = server.create(iam=iam, network={"rules": rules(value="Bearer ${e2b.identity.tokens.cloud}")})
    discovered = server.request("GET", "/.well-known/openid-configuration", headers={}).body
    keys = jwt.PyJWKClient(discovered["jwks_uri"])
    for sandbox in (source, *fork(source, 1)):
        assert curl(sandbox, f"https://{API}/api") == "welcome"
        token = last_call().split()[-1]
        claims = jwt.decode(
            token, keys.get_signing_key_from_jwt(token), audience="sts.test", issuer=discovered["issuer"]
        )
        assert claims["sub"].endswith(f"/team/default/sandbox/{sandbox.sandbox_id}")


@contextlib.contextmanager
def listening(outside, port, *command):
    def is_open():
        with socket.socket() as probe:
            return probe.connect_ex((OTHER, port)) == 0

    with subprocess.Popen([*outside, *command], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_open, f"{command[0]} listens")
            yield
        finally:
            process.kill()


def test_a_proxy_carries_all_tcp_and_fails_closed(server, outside, key, pem):
    def callers(*targets):
        """The addresses that the stand-in sees. Through the proxy, it is called from its own."""
        return sh(sandbox, "; ".join(f"curl -skf -m 20 {target} || echo -" for target in targets)).split()

    proxy = {"address": f"{OTHER}:1080", "username": "tester", "password": "hunter2"}
    secure = {**proxy, "address": f"{OTHER}:1443"}
    secure["tls"] = {"server_name": "stand-in.test", "ca_cert": pem.read_text()}
    web = [f"http://{PUBLIC}:8080/", "http://stand-in.test/", "https://stand-in.test/"]
    with (
        listening(outside, 1080, "microsocks", "-p", "1080", "-u", "tester", "-P", "hunter2"),
        listening(outside, 1443, "socat", f"OPENSSL-LISTEN:1443,fork,cert={pem},verify=0", "TCP:127.0.0.1:1080"),
    ):
        sandbox = server.create(network={"egress_proxy": proxy, "deny_out": [OTHER], "rules": rules()})
        assert callers(*web, f"http://{OTHER}:8080/", f"http://{CLOSED[0]}:8080/") == [PUBLIC] * 3 + ["-"] * 2
        assert curl(sandbox, f"https://{API}/api") == "welcome"
        assert "hunter2" not in json.dumps(server.request("GET", f"/sandboxes/{sandbox.sandbox_id}").body)

        # Only the proxy can resolve this name.
        sandbox.update_network({"egress_proxy": secure, "deny_out": NOTHING, "allow_out": ["localhost"]})
        assert callers(f"--resolve localhost:80:{PUBLIC} http://localhost/", web[0]) == ["127.0.0.1", "-"]

        for wrong in ({**proxy, "password": "wrong"}, {**secure, "tls": True}):
            sandbox.update_network({"egress_proxy": wrong})
            assert callers(web[0]) == ["-"]
        sandbox.update_network({"egress_proxy": proxy})
    assert callers(web[0]) == ["-"]
    sandbox.update_network({})
    assert callers(web[0]) == [HOST]

    for address in (f"{CLOSED[0]}:1080", "private.test:1080"):
        with pytest.raises(Exception, match="internal"):
            sandbox.update_network({"egress_proxy": {"address": address}})
