"""Finding a Go panic in a server's log. The server survives most of them, so no client would notice."""

import re

# scripts/with-server looks for the same when its command has ended.
PANIC = re.compile(r"^(panic|fatal error): |http2?: panic serving", re.MULTILINE)


def check_no_panic(log: str) -> None:
    if found := PANIC.search(log):
        raise AssertionError(f"the server's log has a panic:\n{log[found.start() :][:4000]}")
