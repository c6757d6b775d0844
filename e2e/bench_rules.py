"""Times a guest's HTTPS requests with a header rule and without. make bench-rules runs this."""

import os
import statistics
import tempfile
from pathlib import Path

from e2b import Sandbox, Secret
from harness import Server, sh
from internet import stand_in_internet

HOST = "api.stand-in.test"
ROUNDS = 5


def times(sandbox: Sandbox, path: str, requests: int) -> list[float]:
    """In milliseconds. One curl makes them all, and its first is left out. It checks no certificate on either side."""
    command = f"curl -sk --http1.1 -o /dev/null -w '%{{time_total}} ' 'https://{HOST}{path}#[0-{requests}]'"
    return [1000 * float(word) for word in sh(sandbox, command).split()[1:]]


def main() -> None:
    server = Server(dict(os.environ))
    with (
        tempfile.TemporaryDirectory() as work,
        stand_in_internet(Path(work)),
        server.settings(f'secrets.upstream_ca_file = "{work}/stand-in.pem"'),
    ):
        key = Secret.fill(Secret.create("key", "value"))
        plain = server.create()
        ruled = server.create(network={"rules": {HOST: [{"transform": {"headers": {"Authorization": key}}}]}})
        assert sh(ruled, f"curl -sf https://{HOST}/api") == "welcome"
        print(f"{server.status()['vmm']['vmm']}, medians in ms: without a rule, with one")
        for name, path, requests in (("On an open connection", "/api/keep", 200), ("On a new connection", "/api", 20)):
            rounds = [(times(plain, path, requests), times(ruled, path, requests)) for _ in range(ROUNDS)]
            medians = [statistics.median(time for one in rounds for time in one[side]) for side in (0, 1)]
            print(f"{name}: {medians[0]:.2f}, {medians[1]:.2f}")


main()
