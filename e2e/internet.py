"""The "internet" of the tests: a namespace beside the sealed one, in which stand_in.py runs."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# A range kept for documentation stands for the public internet. The stand-in serves the closed addresses too.
PUBLIC, OTHER, HOST = "203.0.113.80", "203.0.113.81", "203.0.113.1"
RESOLVER, SECOND_RESOLVER = "203.0.113.53", "203.0.113.54"
CLOSED = ["10.77.0.80", "172.16.77.80", "192.168.77.80", "100.64.77.80", "169.254.1.80"]


def certificate(path: Path, *names: str) -> Path:
    """Write one that signs itself, with its key."""
    listed = ",".join(f"DNS:{name}" for name in names)
    command = f"openssl req -x509 -newkey ec -pkeyopt group:P-256 -nodes -subj /O=test -addext subjectAltName={listed}"
    subprocess.run([*command.split(), "-keyout", path, "-out", path], check=True, capture_output=True)
    return path


def ip(command: str, *prefix: str) -> None:
    subprocess.run([*prefix, "ip", *command.split()], check=True)


@contextlib.contextmanager
def serving(pem: Path, *prefix: str, sites: Path | None = None) -> Iterator[int]:
    command = [*prefix, sys.executable, str(Path(__file__).parent / "stand_in.py"), str(pem)]
    if sites:
        command.append(str(sites))
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            assert process.stdout.readline() == b"ready\n"
            yield process.pid
        finally:
            process.kill()


@contextlib.contextmanager
def stand_in_internet(folder: Path, sites: Path | None = None) -> Iterator[tuple[str, ...]]:
    """Yields a command that runs another out there. sites has a folder of files to serve for each host name."""
    routes = subprocess.check_output(["ip", "route", "show", "default"])
    assert not routes, "this namespace has a way out, so the stand-in's addresses could be real ones"
    names = [site.name for site in sites.iterdir()] if sites else []
    pem = certificate(folder / "stand-in.pem", "stand-in.test", "*.stand-in.test", *names)
    apart = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
    with serving(pem, *apart, sites=sites) as outside, serving(pem):
        there = ("nsenter", f"--net=/proc/{outside}/ns/net")
        ip(f"link add wan type veth peer name lan netns {outside}")
        ip(f"address add {HOST}/24 dev wan")
        ip("link set wan up")
        ip("link set lan up", *there)
        for address in (PUBLIC, OTHER, RESOLVER, SECOND_RESOLVER, *CLOSED):
            ip(f"address add {address}/24 dev lan", *there)
            ip(f"route add {address}/32 dev wan")
        try:
            yield there
        finally:
            ip("link delete wan")
