"""Where a guest's packets go."""

import subprocess
from pathlib import Path

import pytest
from harness import eventually, fork, sh, spawn
from internet import CLOSED, HOST, OTHER, PUBLIC, SECOND_RESOLVER, stand_in_internet

pytestmark = pytest.mark.usefixtures("internet")

NOTHING = ["0.0.0.0/0"]


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    with stand_in_internet(tmp_path_factory.mktemp("internet")):
        yield


def get(sandbox, *requests):
    """What the web server answers to each of curl's arguments, or "-"."""
    return sh(sandbox, "; ".join(f"curl -skf -m 10 {request} || echo -" for request in requests)).split()


def fetch(sandbox, hosts):
    return get(sandbox, *(f"-m 5 http://{host}:8080/" for host in hosts))


def lookup(sandbox, name, options=""):
    return sh(
        sandbox, f"RES_OPTIONS='timeout:2 attempts:1 {options}' getent ahostsv4 {name} | awk '{{print $1; exit}}'"
    )


def test_a_guest_reaches_the_internet_by_name_and_through_nat(sandbox):
    # The stand-in answers with the address that the request came from.
    assert fetch(sandbox, [PUBLIC, "stand-in.test"]) == [HOST, HOST]
    sandbox.pause()
    (child,) = sandbox.connect().fork()
    assert fetch(child, ["stand-in.test"]) == [HOST]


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


def test_egress_rules_hold_for_a_vm_from_a_pool(server):
    with server.settings("sandbox.pools = { base = 1 }"):
        eventually(lambda: server.status()["standby"] == 1, "the pool is full")
        assert fetch(server.create(network={"deny_out": [OTHER]}), [PUBLIC, OTHER]) == [HOST, "-"]


@pytest.mark.slow
def test_domains_hold_through_updates_pauses_forks_and_restarts(server):
    def reaches(sandbox):
        urls = ["http://one.test/", "https://one.test/", "https://a.b.wild.test/", "http://two.test/"]
        return [answer == HOST for answer in get(sandbox, *urls, f"-H 'Host: two.test' {PUBLIC}")]

    first, second = [True, True, True, False, False], [False, False, False, True, True]
    sandbox = server.create(network={"allow_out": ["One.test", "*.wild.test"], "deny_out": NOTHING})
    assert reaches(sandbox) == first
    # This tries all along, and so would find a moment in which the way was open.
    spawn(sandbox, f"while :; do curl -s -m 1 {OTHER} {OTHER}:8080 >>leaked; sleep 0.3; done")
    sandbox.pause()
    (child,) = fork(sandbox.connect(), 1)
    assert reaches(sandbox) == first
    sandbox.update_network({"allow_out": ["two.test"], "deny_out": NOTHING})
    assert reaches(sandbox) == second
    server.crash()
    assert (reaches(sandbox), reaches(child)) == (second, first)
    assert sh(sandbox, "cat leaked") == sh(child, "cat leaked") == ""
    assert child.get_info().network["allow_out"] == ["one.test", "*.wild.test"]
    sandbox.update_network({})
    assert reaches(sandbox) == [True] * 5
    eventually(lambda: sh(sandbox, "cat leaked"), "the loop shows that it can get through")


def test_a_domain_opens_nothing_else(server):
    sandbox = server.create(network={"allow_out": ["*.ok.test"], "deny_out": NOTHING})
    closed = [f"{scheme}://{name}.ok.test/" for name in ("private", "host", "loopback") for scheme in ("http", "https")]
    closed += [
        "a.ok.test:8080",
        "ok.test",
        PUBLIC,
        f"https://{PUBLIC}",
        f"--resolve x.test:443:{PUBLIC} https://x.test",
    ]
    assert get(sandbox, "a.ok.test", *closed) == [HOST] + ["-"] * len(closed)
    for transport in ("", "use-vc"):
        assert [lookup(sandbox, name, transport) for name in ("a.ok.test", "exfiltrated.test")] == [PUBLIC, ""]
    assert b"exfiltrated" not in subprocess.check_output(["curl", "-s", f"{PUBLIC}/seen"])

    for servers, answer in (([SECOND_RESOLVER], OTHER), ([], "")):
        policy = {"allowOut": ["*.ok.test"], "denyOut": NOTHING, "dnsServers": servers}
        assert server.request("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", policy).status == 204
        assert lookup(sandbox, "a.ok.test") == answer


@pytest.mark.parametrize("allowed", ["one.test", OTHER])
def test_an_update_cuts_only_the_connections_that_it_denies(server, allowed):
    def grows(file):
        before, after = sh(sandbox, f"wc -c <{file}; sleep 1; wc -c <{file}").split()
        return before != after

    sandbox = server.create(network={"allow_out": [allowed, "two.test"], "deny_out": NOTHING})
    sh(sandbox, "touch cut kept")
    spawn(sandbox, f"curl -sN {allowed}/endless >cut & curl -sN two.test/endless >kept")
    eventually(lambda: grows("cut") and grows("kept"), "both flow")
    sandbox.update_network({"allow_out": ["two.test"], "deny_out": NOTHING})
    eventually(lambda: not grows("cut"), "one has stopped", 10)
    assert grows("kept")


def test_no_way_round_by_another_source_or_ipv6(sandbox):
    def heard():
        return Path("/proc/net/snmp").read_text().split("Ip: ")[2].split()[5]  # packets forwarded

    sh(sandbox, "ip address add 198.51.100.7/32 dev eth0; ip address add 10.213.0.3/32 dev eth0", "root")
    before = heard()
    assert (
        get(sandbox, *(f"-m 2 --interface {source} {PUBLIC}" for source in ("198.51.100.7", "10.213.0.3"))) == ["-"] * 2
    )
    sh(
        sandbox,
        "echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6; ip address add 2001:db8::2/64 dev eth0 nodad",
        "root",
    )
    assert get(sandbox, "-m 2 'http://[fe80::ae:ff:fe00:1%25eth0]'", "-m 2 'http://[2001:db8::1]'") == ["-"] * 2
    assert heard() == before
    assert get(sandbox, PUBLIC) == [HOST]
    assert heard() != before


@pytest.mark.slow
def test_what_the_operator_opens_and_limits(server):
    settings = f'network.open = ["10.0.0.0/8", "{HOST}/32"]\nnetwork.max_connections = 8\nnetwork.max_mbit = 8'
    with server.settings(settings):
        sandbox = server.create()
        assert [answer != "-" for answer in fetch(sandbox, [*CLOSED[:2], HOST, "10.213.0.0"])] == [
            True,
            False,
            True,
            False,
        ]
        # A limit that failed would show as all of the file, whereas a slow host gives only less.
        assert 0 < int(sh(sandbox, f"curl -s -m 3 {PUBLIC}/large | wc -c")) < 6 << 20
        script = f"""import socket
kept = [socket.socket() for _ in range(12)]
for s in kept: s.settimeout(2)
print(sum(s.connect_ex(("{PUBLIC}", 80)) == 0 for s in kept))"""
        assert 6 <= int(sh(server.create(), f"python3 -c '{script}'")) <= 8
        server.kill_all()


@pytest.mark.slow
def test_beside_other_firewalls(server, sandbox):
    def run(command):
        return subprocess.check_output(command, shell=True, text=True)

    def doctor():
        return next(line for line in server.run("doctor").stdout.splitlines() if "firewall" in line)

    # What Docker and ufw do: a policy of dropping, and a chain for the operator's own rules.
    run(f"iptables-nft -N USER; iptables-nft -A FORWARD -j USER; iptables-nft -A USER -d {OTHER} -j REJECT")
    try:
        run("iptables-nft -P FORWARD DROP")
        eventually(lambda: fetch(sandbox, [PUBLIC, OTHER, CLOSED[0]]) == [HOST, "-", "-"], "the guest gets through")
        assert "-i aenv+" in run("iptables-nft -S FORWARD")
        assert doctor().startswith("ok")
        with server.settings("network.pass_firewall = false"):
            assert fetch(sandbox, [PUBLIC]) == ["-"]
            assert "the chain FORWARD of the table filter drops" in doctor()
        run("nft 'table inet theirs { chain out { type filter hook forward priority 0; policy drop; }; }'")
        assert "the chain out of the table theirs drops" in doctor()
    finally:
        run("nft flush ruleset")
    eventually(lambda: fetch(sandbox, [PUBLIC, HOST]) == [HOST, "-"], "our rules are back")


def test_callers_cannot_point_the_server_at_internal_registries(server):
    config = Path(server.env["AGENTENV_CONFIG"])
    before = config.read_text()
    config.write_text(before.replace('registries.plain_http = ["127.0.0.1", "localhost"]', ""))
    try:
        with server.settings(f'registries.internal = ["{CLOSED[1]}/32"]\nregistries.outage_seconds = 1'):
            for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]:443", "0.0.0.0", HOST, CLOSED[0], CLOSED[4]):
                reply = server.request("POST", "/v2/sandboxes", {"templateID": f"{host}/image"})
                assert (reply.status, "registries.internal" in reply.body["message"]) == (400, True), reply.body
            # These are reached, as their certificate shows.
            for host in (PUBLIC, CLOSED[1]):
                assert (
                    "certificate"
                    in server.request("POST", "/v2/sandboxes", {"templateID": f"{host}/a"}).body["message"]
                )
    finally:
        config.write_text(before)
        server.crash()
