"""Options: pauses without memory, silent guests, retention, repeated creates, metrics, logs and lists."""

import json
import socket
import urllib.parse
from datetime import UTC, datetime, timedelta

import pytest
from e2b import GuestUnresponsiveException, Sandbox, SandboxException, SandboxState, ServiceBusyException, Template
from harness import SILENT_HALT, eventually, own_server, sh, spawn, upload_program

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


@pytest.mark.firecracker
@pytest.mark.parametrize("way", ["pause", "resume", "snapshot", "deadline"])
def test_starting_from_the_disk_alone(server, way):
    on_timeout = {"action": "pause", "mode": "filesystem"}
    sandbox = server.create(envs={"KEPT": "variable"}, lifecycle={"on_timeout": on_timeout})
    boot = sh(sandbox, BOOT_ID)
    spawn(sandbox, "exec sleep 10000")
    sh(sandbox, "echo memory >/dev/shm/gone; echo '192.0.2.1 mine' | sudo tee -a /etc/hosts; echo unsynced >file")

    if way == "snapshot":
        fresh = server.create(sandbox.create_snapshot(mode="filesystem").snapshot_id)
        assert sh(sandbox, "cat /dev/shm/gone") == "memory"
    elif way == "resume":
        sandbox.pause()
        fresh = sandbox.connect(on_resume="reboot")
    else:
        sandbox.pause(mode="filesystem") if way == "pause" else sandbox.set_timeout(1)
        path = f"/sandboxes/{sandbox.sandbox_id}"
        eventually(lambda: server.request("GET", path).body.get("pauseMode") == "filesystem", "it is paused")
        fresh = sandbox.connect()

    assert fresh.commands.list() == []
    assert sh(fresh, BOOT_ID) != boot
    assert sh(fresh, "cat file; ls /dev/shm; echo $KEPT; whoami; tail -1 /etc/hosts").split() == [
        *("unsynced", "variable", "user", "192.0.2.1", "mine")
    ]
    sh(fresh, "echo again >/dev/shm/kept")
    fresh.pause()
    assert sh(fresh.connect(), "cat /dev/shm/kept file").split() == ["again", "unsynced"]


@pytest.mark.slow
def test_a_guest_that_does_not_answer():
    with own_server("sandbox.guest_timeout_seconds = 10") as server:
        sandbox = server.create()
        sh(sandbox, "echo saved >file; sync")
        spawn(sandbox, "sleep 1; sudo ip link set eth0 down")
        await_silence(server, sandbox)
        for refused in ({"strict": True}, {"mode": "filesystem"}):
            with pytest.raises(ServiceBusyException, match="still running"):
                sandbox.pause(**refused)

        assert sandbox.pause()
        assert sandbox.get_info().envd_unresponsive_at_pause
        with pytest.raises(GuestUnresponsiveException):
            sandbox.connect()
        server.cli("resume", "--from-disk", sandbox.sandbox_id)
        assert sandbox.files.read("file") == "saved\n"


def await_silence(server, sandbox):
    eventually(lambda: server.request("GET", f"/sandboxes/{sandbox.sandbox_id}/metrics").status == 503, "it is silent")


@pytest.mark.slow
def test_the_pause_of_a_halted_guest_does_not_replace_a_good_one():
    with own_server("sandbox.guest_timeout_seconds = 5") as server:
        sandbox = server.create()
        sh(sandbox, "echo unsynced >file")
        sandbox.pause()
        spawn(sandbox.connect(), f"sleep 1; {SILENT_HALT}")
        await_silence(server, sandbox)
        assert sandbox.pause()
        with pytest.raises(GuestUnresponsiveException, match="rollback"):
            sandbox.connect()
        server.cli("gc")
        server.cli("rollback", sandbox.sandbox_id)
        assert sandbox.files.read("file") == "unsynced\n"


@pytest.mark.slow
def test_a_guest_that_was_too_busy_to_answer_comes_back_with_its_processes():
    with own_server("sandbox.guest_timeout_seconds = 8") as server:
        sandbox = server.create()
        pid = spawn(sandbox, "echo kept >/dev/shm/word; sleep infinity")
        spawn(sandbox, f"sleep 1; sudo {upload_program(sandbox, 'hog.py')} 30")
        await_silence(server, sandbox)
        assert sandbox.pause()
        assert sandbox.get_info().envd_unresponsive_at_pause
        assert sh(sandbox.connect(), "cat /dev/shm/word") == "kept"
        assert pid in [process.pid for process in sandbox.commands.list()]


def test_paused_retention(server):
    sandbox = server.create(lifecycle={"paused_retention": 3600})
    assert sandbox.get_info().paused_expires_at is None
    sandbox.pause()
    info = sandbox.get_info()
    assert info.paused_expires_at == info.end_at + timedelta(hours=1)
    sandbox.set_paused_retention(7200)
    assert sandbox.get_info().paused_expires_at > info.end_at + timedelta(hours=2)
    sandbox.set_paused_retention(None)
    assert sandbox.get_info().paused_expires_at is None


def abandon_create(server):
    """Send a create, and hang up once the server has begun on it."""
    slots = server.data_dir.parent / "run" / "vms"
    eventually(lambda: not list(slots.glob("*/disk")), "earlier sandboxes are cleared away")
    api, body = urllib.parse.urlsplit(server.env["E2B_API_URL"]), json.dumps({"templateID": "base"})
    head = f"POST /v2/sandboxes HTTP/1.1\r\nHost: x\r\nX-API-Key: {server.env['E2B_API_KEY']}\r\n"
    with socket.create_connection((api.hostname, api.port)) as conn:
        conn.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        while not (claimed := list(slots.glob("*/disk"))):
            pass
    return claimed[0]


def test_a_create_that_was_given_up_and_repeated_leaves_one_sandbox(server):
    abandoned = abandon_create(server)
    repeated = server.create()
    eventually(lambda: not abandoned.exists(), "the first VM is gone")
    assert server.cli("ls", "--quiet") == repeated.sandbox_id


KEYED_OPTIONS = [
    {},
    {"metadata": {"b": "<é>\u2028", "a": ""}, "envs": {"Z": "1", "A": "\N{PILE OF POO}"}},
    {"network": {"allow_public_traffic": False, "deny_out": ["0.0.0.0/0"], "allow_out": ["*.stand-in.test"]}},
    {"lifecycle": {"on_timeout": "pause", "auto_resume": True}, "allow_internet_access": False},
]


def test_idempotency_keys_of_all_kinds_of_create_outlast_a_restart(server):
    def through_sdk():
        made = [server.create(idempotency_key=f"kind-{i}", **options) for i, options in enumerate(KEYED_OPTIONS)]
        return [(s.sandbox_id, s._envd_access_token, s.traffic_access_token) for s in made]

    def by_hand(body):
        return server.request(
            "POST", "/sandboxes", body, {"X-API-Key": server.env["E2B_API_KEY"], "Idempotency-Key": "by-hand"}
        )

    first = through_sdk()
    raw = by_hand(
        b'{"templateID":"base","timeout":600,"iam":{},"metadata":{"a":"1","b":"2"},"network":{"dnsServers":[]}}'
    )
    server.cli("pause", first[1][0])
    server.cli("rm", first[2][0])
    server.crash()
    assert through_sdk() == first
    reordered = b'{"network": {"dnsServers": []}, "metadata": {"b": "2", "a": "1"}, "iam": { },'
    reordered += b' "timeout": 600, "templateID": "base"}'
    assert (raw.status, by_hand(reordered).body) == (201, raw.body)
    assert len(server.listed()) == len(KEYED_OPTIONS)


def test_metrics_and_logs(server, sandbox):
    def log(of):
        return [
            entry["message"] for entry in server.request("GET", f"/sandboxes/{of.sandbox_id}/logs").body["logEntries"]
        ]

    pid = spawn(sandbox, "head -c 64M /dev/zero >/dev/shm/used; while :; do :; done")
    busy = eventually(
        lambda: [m for m in sandbox.get_metrics() if m.cpu_used_pct > 25 and m.mem_used > 64 << 20], "a sample"
    )[0]
    assert (busy.cpu_count, busy.mem_total > 400 << 20, 0 < busy.disk_used < busy.disk_total) == (2, True, True)
    assert sandbox.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []
    sandbox.commands.kill(pid)
    eventually(lambda: "ended" in log(sandbox)[-1], "the guest has noted the end")
    sandbox.pause()
    assert (sandbox.get_metrics(), log(sandbox)[1:]) == ([], ["sandbox paused"])

    (child,) = sandbox.connect().fork()
    assert busy in sandbox.get_metrics()
    assert busy not in child.get_metrics()
    assert [line.split(":")[0] for line in log(sandbox)[1:]] == [
        *(f"process {pid} started", f"process {pid} ended", "sandbox paused", "sandbox resumed")
    ]
    assert log(child) == [f"sandbox forked from {sandbox.sandbox_id}"]


def test_named_snapshots_and_template_lists(server, sandbox):
    for tag, content in (("v1", "first"), ("v2", "second"), ("v1", "replaced")):
        sandbox.files.write("version", content)
        sandbox.create_snapshot(name=f"series:{tag}")
    builds = Template.list_builds("default/series", **server.options).next_items()
    assert [build.tags for build in builds] == [["v1"], ["v2"]]
    assert sorted(tag.tag for tag in Template.get_tags("series", **server.options)) == ["v1", "v2"]
    for reference, content in (("series:v1", "replaced"), (f"series:{builds[1].build_id}", "second")):
        assert server.create(reference).files.read("version") == content
    with pytest.raises(SandboxException, match="tag does not exist"):
        server.create("series")
    assert len(Sandbox.list_snapshots(name="series", **server.options).next_items()) == 2

    (base,) = Template.list(**server.options).next_items()
    assert base.names == ["shared/base"]
    assert Template.get_info("base", **server.options).template_id == base.template_id == sandbox.get_info().template_id
    assert (Template.exists("base", **server.options), Template.exists("nope", **server.options)) == (True, False)
    assert sandbox.get_info().state == SandboxState.RUNNING
