"""An HTTP proxy that answers from a folder, for a host without a network.

usage: replay.py FOLDER COMMAND...   fills the folder with what the command fetches through it
"""

import contextlib
import os
import subprocess
import sys
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@contextlib.contextmanager
def proxy(folder: Path, *, record: bool = False) -> Iterator[str]:
    """Yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            file = folder / urllib.parse.quote(self.path, safe="")
            if record and not file.exists():
                with contextlib.suppress(urllib.error.HTTPError), urllib.request.urlopen(self.path) as answer:
                    file.write_bytes(answer.read())
            content = file.read_bytes() if file.exists() else b""
            self.send_response_only(200 if file.exists() else 404)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    with proxy(Path(sys.argv[1]), record=True) as url:
        subprocess.run(sys.argv[2:], env=os.environ | {"http_proxy": url}, check=True)
