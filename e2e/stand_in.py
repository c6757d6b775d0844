"""A stand-in for the internet: web servers that say who called, and name servers that note what was asked.

usage: stand_in.py PEM [SITES]

SITES is a folder with a folder of files for each host name.
"""

import base64
import contextlib
import hashlib
import mimetypes
import socket
import ssl
import sys
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import BaseRequestHandler, StreamRequestHandler, TCPServer, ThreadingTCPServer, UDPServer

RESOLVERS = {"203.0.113.53": "203.0.113.80", "203.0.113.54": "203.0.113.81"}
# By a name's first label.
SPECIAL = {b"private": "10.77.0.80", b"host": "203.0.113.1", b"loopback": "127.0.0.1"}
IP_FREEBIND = 15
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"

seen: list[bytes] = []
sites = {site.name: site for folder in sys.argv[2:] for site in Path(folder).iterdir()}


class WhoCalled(BaseHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass

    def serve_api(self) -> None:
        """Demand a key, and note it without giving it back. /api/go/URL redirects, and /api/socket is a WebSocket."""
        self.protocol_version, self.close_connection = "HTTP/1.1", self.path != "/api/keep"
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        key = self.headers.get("Authorization", "")
        seen.append(f"{self.headers['Host']} {self.path} {key}".encode())
        if key and self.path == "/api/socket":
            proof = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
            self.send_response(101)
            self.send_header("Connection", "Upgrade")
            self.send_header("Upgrade", "websocket")
            self.send_header("Sec-WebSocket-Accept", base64.b64encode(proof).decode())
            self.end_headers()
            self.wfile.write(b"\x81\x07welcome")
            self.rfile.read(1)
            return
        target = self.path.partition("/api/go/")[2]
        self.send_response(302 if target else 200 if key else 401)
        self.send_header("Location", target)
        self.send_header("Content-Length", "8")
        self.send_header("Connection", "close" if self.close_connection else "keep-alive")
        self.end_headers()
        self.wfile.write(b"welcome\n" if key else b"refused\n")

    def serve_file(self, site: Path) -> None:
        # apt reads past the answer, and takes a close without TLS's own farewell for an error.
        self.protocol_version, self.close_connection = "HTTP/1.1", False
        file = site / urllib.parse.unquote(self.path).lstrip("/")
        if file.is_dir():
            file /= "index.html"
        content = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if file.is_file() else 404)
        self.send_header("Content-Type", mimetypes.types_map.get(file.suffix, "application/octet-stream"))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_HEAD(self) -> None:
        self.serve_file(sites[self.headers["Host"]])

    def do_GET(self) -> None:
        if site := sites.get(self.headers["Host"]):
            self.serve_file(site)
            return
        if self.path.startswith("/api"):
            self.serve_api()
            return
        self.send_response(200)
        self.end_headers()
        with contextlib.suppress(OSError):
            while self.path == "/endless":
                self.wfile.write(b"more\n")
                time.sleep(0.1)
            answers = {"/seen": b"\n".join(seen), "/large": bytes(16 << 20)}
            self.wfile.write(answers.get(self.path, f"{self.client_address[0]}\n".encode()))


class Web(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_: object) -> None:
        pass  # some clients are meant to refuse its certificate

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # the usual one would look its own name up


def resolve(query: bytes, resolver: str) -> bytes:
    seen.append(query)
    question = query[12 : query.index(b"\0", 12) + 5]
    wants_ipv4 = question[-4:-2] == b"\0\1"
    address = SPECIAL.get(question[1 : 1 + question[0]], RESOLVERS[resolver])
    header = query[:2] + b"\x81\x80\0\1\0" + bytes([wants_ipv4]) + bytes(4)
    return header + question + (b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address) if wants_ipv4 else b"")


class Query(BaseRequestHandler):
    def handle(self) -> None:
        query, server = self.request
        server.sendto(resolve(query, server.getsockname()[0]), self.client_address)


class StreamedQueries(StreamRequestHandler):
    def handle(self) -> None:
        while size := self.rfile.read(2):
            answer = resolve(self.rfile.read(int.from_bytes(size)), self.request.getsockname()[0])
            self.wfile.write(len(answer).to_bytes(2) + answer)


def main() -> None:
    servers: list[TCPServer] = [Web(("", port), WhoCalled) for port in (443, 80, 8080)]
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(sys.argv[1])
    servers[0].socket = tls.wrap_socket(servers[0].socket, server_side=True, do_handshake_on_connect=False)
    for resolver in RESOLVERS:
        for kind, handler in ((UDPServer, Query), (ThreadingTCPServer, StreamedQueries)):
            servers.append(kind((resolver, 53), handler, bind_and_activate=False))
            servers[-1].socket.setsockopt(socket.SOL_IP, IP_FREEBIND, 1)  # the address is added later
            servers[-1].server_bind()
            servers[-1].server_activate()
    for server in servers:
        threading.Thread(target=server.serve_forever).start()
    print("ready", flush=True)
    threading.Event().wait()


main()
