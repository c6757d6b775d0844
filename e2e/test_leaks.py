"""Whether anything is left of many lifecycles."""

import contextlib
import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from harness import count, sh
from leaks import expect_no_leak, settled_census


def abandon(server, path, body, after):
    """Send a request, and leave without its answer."""
    host, port = server.env["E2B_API_URL"].removeprefix("http://").split(":")
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: api\r\nX-API-Key: {server.env['E2B_API_KEY']}\r\nContent-Length: {len(text)}"
    with socket.create_connection((host, int(port))) as conn:
        conn.sendall(f"{head}\r\n\r\n{text}".encode())
        time.sleep(after)


def test_lifecycles_leave_nothing_even_when_their_clients_leave(server):
    def lifecycle(seed):
        rng = random.Random(seed)
        # A short timeout, since the client may leave just too late for the server to know.
        if rng.random() < 0.15:
            return abandon(server, "/v2/sandboxes", {"templateID": "base", "timeout": 1}, rng.random() / 3)
        sandbox = server.create()
        match rng.randrange(10):
            case 0:
                assert sh(sandbox, "echo used") == "used"
            case 1:
                sandbox.pause()
                abandon(server, f"/sandboxes/{sandbox.sandbox_id}/connect", {}, rng.random() / 5)
            case 2:
                abandon(server, f"/sandboxes/{sandbox.sandbox_id}/pause", {}, rng.random() / 5)
            case 3:
                abandon(server, f"/sandboxes/{sandbox.sandbox_id}/fork", {"timeout": 1}, rng.random() / 3)
            case 4:
                with contextlib.closing(sandbox.files.read("/usr/bin/git", format="stream")) as download:
                    next(iter(download))
        assert sandbox.kill()

    baseline = settled_census(server)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lifecycle, range(count(30, 2000))))
    expect_no_leak(server, baseline)
