"""The server on a network: TLS, and clients that mean harm."""

import contextlib
import http.client
import os
import resource
import socket
import ssl
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import MIB, PATIENCE, eventually, sh
from internet import RESOLVER, certificate, ip, serving

ADDRESS = ("127.0.0.1", 8000)
DOMAIN = "sandboxes.test"

CLIENT = """
import ssl, urllib.request
from e2b import Sandbox, Template
from websockets.sync.client import connect
Template.build(Template(file_context_path=".").from_template("base").copy("guest/web.py", "web.py"), "web")
with Sandbox.create("web") as sandbox:
    sandbox.commands.run("python3 web.py 0.0.0.0 8080", background=True)
    sandbox.commands.run("until ss -ltn | grep -q :8080; do sleep 0.2; done")
    print(urllib.request.urlopen(f"https://{sandbox.get_host(8080)}/").status)
    with connect(f"wss://{sandbox.get_host(8080)}/") as ws:
        ws.send("echoed")
        print("echoed" in ws.recv())
    sandbox.files.write("large", bytes(5 << 20))
    print(len(urllib.request.urlopen(sandbox.download_url("large")).read()))
Template.delete("web")
"""


def test_the_domain_alone_is_enough_with_the_local_ca(server, tmp_path):
    # The stand-in's name server gives every name this address, which here is the host's.
    here = "203.0.113.80"
    (tmp_path / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
    with contextlib.ExitStack() as undo:
        for address in (RESOLVER, here):
            ip(f"address add {address} dev lo")
            undo.callback(ip, f"address delete {address}/32 dev lo")
        undo.enter_context(serving(certificate(tmp_path / "unused.pem", "unused.test")))
        undo.enter_context(server.settings(f'listen = "0.0.0.0:8000"\ntls.domain = "{DOMAIN}"'))
        (tmp_path / "ca.pem").write_text(server.cli("ca"))
        server.crash()
        exports = dict(line.removeprefix("export ").split("=") for line in server.cli("env").splitlines())
        assert (exports["E2B_DOMAIN"], "E2B_API_URL" in exports) == (f"{DOMAIN}:8000", False)
        env = {"PATH": os.environ["PATH"], "SSL_CERT_FILE": str(tmp_path / "ca.pem"), **exports}

        def client(*command):
            script = f'mount --bind {tmp_path}/resolv.conf /etc/resolv.conf && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", script, "-", *command]
            return subprocess.check_output(command, env=env, cwd=Path(__file__).parent, text=True).split()

        assert client(sys.executable, "-c", CLIENT) == ["200", "True", str(5 * MIB)]
        assert client("agentenv", "run", "--", "echo", "hello") == ["hello"]
        health = f"https://api.{DOMAIN}:8000/health"
        assert client("curl", "-s", "--cacert", env["SSL_CERT_FILE"], "-w", "%{http_version}", health) == ["2"]


def test_the_operators_certificate_is_read_again(server, tmp_path):
    def trusted_by(pem):
        with contextlib.suppress(ssl.SSLCertVerificationError), socket.create_connection(ADDRESS) as conn:
            ssl.create_default_context(cafile=pem).wrap_socket(conn, server_hostname=f"api.{DOMAIN}").close()
            return True

    old, new = (certificate(tmp_path / name, f"*.{DOMAIN}") for name in ("old", "new"))
    live = tmp_path / "live"
    live.write_bytes(old.read_bytes())
    with server.settings(f'tls = {{ domain = "{DOMAIN}", cert_file = "{live}", key_file = "{live}" }}'):
        pid, log = server.status()["pid"], Path(os.environ["AGENTENV_LOG"])
        certificate(live, "wrong.test")
        eventually(lambda: trusted_by(old) and "going on with the old" in log.read_text(), "a wrong one is passed over")
        live.write_bytes(new.read_bytes())
        eventually(lambda: trusted_by(new), "the new one is served")
        assert (server.status()["pid"], trusted_by(old)) == (pid, None)


def test_plain_http_beyond_loopback_needs_a_setting(server, tmp_path):
    (tmp_path / "config.toml").write_text(f'listen = ":0"\nrun_dir = "{tmp_path.parent}/r"')
    env = server.env | {"AGENTENV_CONFIG": str(tmp_path / "config.toml"), "AGENTENV_DATA_DIR": str(tmp_path)}
    done = subprocess.run(["agentenv", "serve"], env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, "insecure_http" in done.stderr) == (1, True)


def test_a_valid_client_works_under_stalled_connections_and_bad_keys(server, sandbox):
    def resident():
        return int(Path(f"/proc/{server.pid_of('admin')}/statm").read_text().split()[1]) * 4096

    def stall(n):
        conn = socket.create_connection(ADDRESS)
        body = b"POST /v2/sandboxes HTTP/1.1\r\nHost: a\r\nContent-Length: 1000\r\n\r\n{"
        conn.sendall([b"", b"GET / HTTP/1.1\r\nX: " + b"x" * 60_000, body][n % 3])
        return conn

    def flood():
        statuses = Counter()
        with contextlib.closing(http.client.HTTPConnection(*ADDRESS)) as conn:
            while not done.is_set() and statuses.total() < 200:
                with contextlib.suppress(ConnectionError):  # a stranger's may be closed
                    conn.request("GET", "/v2/sandboxes", headers={"X-API-Key": "e2b_" + os.urandom(20).hex()})
                    with conn.getresponse() as response:
                        response.read()
                        statuses[response.status] += 1
                    continue
                conn.close()
        return statuses

    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    before, done = resident(), threading.Event()
    stream = sandbox.commands.run("read line; echo $line", stdin=True, background=True, timeout=0)
    with contextlib.ExitStack() as undo, ThreadPoolExecutor(32) as pool:
        undo.callback(server.crash)  # which forgets this address's failures
        floods = [pool.submit(flood) for _ in range(32)]
        try:
            for total in (1000, 2000):
                for n in range(total):
                    undo.enter_context(stall(n))
                assert sh(server.create(), "echo served") == "served"
                print(
                    f"after {total} more stalled connections the server has grown by {(resident() - before) >> 20} MiB"
                )
                assert resident() - before < 256 * MIB
            assert len(os.listdir(f"/proc/{server.pid_of('admin')}/fd")) < 2300
            sandbox.commands.send_stdin(stream.pid, "still open\n")
            assert stream.wait().stdout == "still open\n"
        finally:
            done.set()
        statuses = sum((each.result() for each in floods), Counter())
    print("bad keys got", dict(statuses))
    assert statuses[429] > 0
    assert set(statuses) <= {401, 429}
