"""Where a guest's packets go. The "internet" is a namespace that this test makes beside the sealed one."""

import subprocess
import sys
from pathlib import Path

import pytest
from harness import eventually, sh, spawn

# A range kept for documentation stands for the public internet. The stand-in serves the closed addresses too.
PUBLIC, OTHER, RESOLVER, HOST = "203.0.113.80", "203.0.113.81", "203.0.113.53", "203.0.113.1"
CLOSED = ["10.77.0.80", "172.16.77.80", "192.168.77.80", "100.64.77.80", "169.254.1.80"]


def ip(command, *prefix):
    subprocess.run([*prefix, "ip", *command.split()], check=True)


def serve(*prefix):
    process = subprocess.Popen([*prefix, sys.executable, Path(__file__).parent / "stand_in.py"], stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"ready\n"
    return process


@pytest.fixture(scope="module")
def internet():
    routes = subprocess.check_output(["ip", "route", "show", "default"])
    assert not routes, "this namespace has a way out, so the stand-in's addresses could be real ones"
    outside, on_host = serve("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"), serve()
    there = ("nsenter", f"--net=/proc/{outside.pid}/ns/net")
    ip(f"link add wan type veth peer name lan netns {outside.pid}")
    ip(f"address add {HOST}/24 dev wan")
    ip("link set wan up")
    ip("link set lan up", *there)
    for address in (PUBLIC, OTHER, RESOLVER, *CLOSED):
        ip(f"address add {address}/24 dev lan", *there)
        ip(f"route add {address}/32 dev wan")
    yield
    ip("link delete wan")
    for process in (outside, on_host):
        process.kill()
        process.communicate()


def fetch(sandbox, hosts):
    """What each host's web server answers, or "-"."""
    return sh(sandbox, f"for h in {' '.join(hosts)}; do curl -sf -m 5 http://$h:8080/ || echo -; done").split()


@pytest.mark.usefixtures("internet")
def test_a_guest_reaches_the_internet_by_name_and_through_nat(sandbox):
    # The stand-in answers with the address that the request came from.
    assert fetch(sandbox, [PUBLIC, "stand-in.test"]) == [HOST, HOST]
    sandbox.pause()
    (child,) = sandbox.connect().fork()
    assert fetch(child, ["stand-in.test"]) == [HOST]


@pytest.mark.usefixtures("internet")
def test_a_guest_reaches_neither_the_host_nor_private_ranges_nor_other_sandboxes(server, sandbox):
    neighbour = server.create()
    spawn(neighbour, "exec python3 -m http.server 8080")
    sh(neighbour, "until curl -so /dev/null localhost:8080; do sleep 0.2; done")
    links = subprocess.check_output(["ip", "-4", "-brief", "address"], text=True).splitlines()
    host_ends = [line.split()[2].removesuffix("/31") for line in links if line.startswith("aenv")]
    slot_ends = [f"{a.rsplit('.', 1)[0]}.{int(a.rsplit('.', 1)[1]) + 1}" for a in host_ends]

    # Each is there to be reached, for anyone who is allowed to.
    for address in (HOST, host_ends[0], *CLOSED):
        subprocess.run(["curl", "-sf", "-o", "/dev/null", f"http://{address}:8080/"], check=True)
    forbidden = [HOST, "169.254.77.1", *CLOSED, *host_ends, *slot_ends]
    assert fetch(sandbox, [PUBLIC, *forbidden]) == [HOST] + ["-"] * len(forbidden)

    # Nor can another process on the host reach a guest around the proxy.
    for address in slot_ends:
        assert subprocess.run(["curl", "-s", "-m", "2", f"http://{address}:49983/health"], check=False).returncode != 0


@pytest.mark.usefixtures("internet")
def test_egress_rules_hold_through_updates_pauses_forks_and_restarts(server):
    def reaches(sandbox):
        resolves = sh(sandbox, "RES_OPTIONS='timeout:1 attempts:1' getent ahostsv4 stand-in.test; true") != ""
        return [answer == HOST for answer in fetch(sandbox, [PUBLIC, OTHER, CLOSED[0]])] + [resolves]

    sandbox = server.create(allow_internet_access=False, network={"allow_out": [OTHER, CLOSED[0]]})
    assert sandbox.get_info().allow_internet_access is False
    sandbox.pause()
    (child,) = sandbox.connect().fork()
    server.crash()
    assert reaches(sandbox) == reaches(child) == [False, True, False, False]

    many = [f"198.51.100.{n}" for n in range(255)] * 2
    sandbox.update_network({"deny_out": [*many, f"{OTHER}/32"], "allow_out": many})
    assert reaches(sandbox) == [True, False, False, True]
    sandbox.update_network({})
    assert reaches(sandbox) == [True, True, False, True]
    assert reaches(child) == [False, True, False, False]


@pytest.mark.usefixtures("internet")
def test_egress_rules_hold_for_a_vm_from_a_pool(server):
    with server.settings("sandbox.pools = { base = 1 }"):
        eventually(lambda: server.status()["standby"] == 1, "the pool is full")
        assert fetch(server.create(network={"deny_out": [OTHER]}), [PUBLIC, OTHER]) == [HOST, "-"]
