"""Debian's docker-registry, and a gateway before it that asks for tokens and can stall."""

import base64
import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import eventually

# A cluster's nodes each have a loopback of their own.
HOST = os.environ.get("TEST_CLUSTER", "127.0.0.1")


class Registry:
    def __init__(self, folder: Path, inside: Sequence[str] = (), address: str = "") -> None:
        """inside is a command that runs another in the network namespace where it should listen."""
        with socket.create_server((HOST, 0)) as probe:
            self.address = address or f"{HOST}:{probe.getsockname()[1]}"
        self.folder, self.inside = folder, inside

    def __enter__(self) -> "Registry":
        storage = {"filesystem": {"rootdirectory": str(self.folder / "registry")}}
        config = self.folder / "registry.yml"
        config.write_text(json.dumps({"version": 0.1, "storage": storage, "http": {"addr": self.address}}))
        with open(self.folder / "access.log", "a") as log:
            command = [*self.inside, "docker-registry", "serve", str(config)]
            self.process = subprocess.Popen(command, stdout=log, stderr=subprocess.DEVNULL)
        probe = [*self.inside, "curl", "-sfo", "/dev/null", f"http://{self.address}/v2/"]
        eventually(lambda: subprocess.run(probe, check=False).returncode == 0, "the registry answers")
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def sent(self) -> int:
        """The bytes of blobs that it has sent, by its own log."""
        log = (self.folder / "access.log").read_text()
        return sum(int(size) for size in re.findall(r'"GET \S+/blobs/\S+ \S+" 20[06] (\d+)', log))


class Gateway(ThreadingHTTPServer):
    """With a password, it gives tokens for that which last token_seconds. While flowing is clear, layers stall."""

    def __init__(self, registry: Registry) -> None:
        super().__init__((HOST, 0), Relay)
        self.registry, self.address = registry, f"{HOST}:{self.server_port}"
        self.password, self.token_seconds, self.tokens, self.manifests = "", 10, 0, 0
        self.flowing, self.stalled = threading.Event(), threading.Event()
        self.flowing.set()

    def reference(self, direct: str) -> str:
        return direct.replace(self.registry.address, self.address)

    def stall(self) -> None:
        self.stalled.clear()
        self.flowing.clear()


class Relay(BaseHTTPRequestHandler):
    server: Gateway

    def log_message(self, *_: object) -> None:
        pass

    def answer(self, status: int, body: bytes, headers: Sequence[tuple[str, str]] = ()) -> None:
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        gateway = self.server
        kind, _, given = self.headers.get("Authorization", "").partition(" ")
        if kind == "Basic" and base64.b64decode(given).decode() == f"tester:{gateway.password}":
            gateway.tokens += 1
            self.answer(200, json.dumps({"token": str(time.monotonic() + gateway.token_seconds)}).encode())
        elif gateway.password and (kind != "Bearer" or float(given) < time.monotonic()):
            self.answer(401, b"", [("WWW-Authenticate", f'Bearer realm="http://{gateway.address}/token"')])
        else:
            gateway.manifests += "/manifests/V1" in self.path
            if "Range" in self.headers and not gateway.flowing.is_set():
                gateway.stalled.set()
                gateway.flowing.wait()
            with (
                contextlib.suppress(OSError),
                contextlib.closing(http.client.HTTPConnection(gateway.registry.address)) as up,
            ):
                up.request("GET", self.path, headers=dict(self.headers))
                response = up.getresponse()
                self.answer(response.status, b"", response.getheaders())
                shutil.copyfileobj(response, self.wfile)


@contextlib.contextmanager
def gateway_to(registry: Registry) -> Iterator[Gateway]:
    with Gateway(registry) as gateway:
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        try:
            yield gateway
        finally:
            gateway.flowing.set()
            gateway.shutdown()
