"""A stand-in for a host on the internet: a web server that says who called, and a name server with one answer."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

ANSWER = "203.0.113.80"
RESOLVER = "203.0.113.53"
IP_FREEBIND = 15


class WhoCalled(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{self.client_address[0]}\n".encode())


class Web(ThreadingHTTPServer):
    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # the usual one would look its own name up


def resolve(server: socket.socket) -> None:
    while True:
        query, client = server.recvfrom(512)
        question = query[12 : query.index(b"\0", 12) + 5]
        wants_ipv4 = question[-4:-2] == b"\0\1"
        header = query[:2] + b"\x81\x80\0\1\0" + bytes([wants_ipv4]) + bytes(4)
        record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(ANSWER) if wants_ipv4 else b""
        server.sendto(header + question + record, client)


def main() -> None:
    dns = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    dns.setsockopt(socket.SOL_IP, IP_FREEBIND, 1)  # the address is added later
    dns.bind((RESOLVER, 53))
    threading.Thread(target=resolve, args=(dns,), daemon=True).start()
    web = Web(("", 8080), WhoCalled)
    print("ready", flush=True)
    web.serve_forever()


main()
