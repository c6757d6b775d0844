"""A kill and an I/O error at every fault point. make test-faults runs this, on a build that has them."""

import contextlib
import itertools
import os
import signal
from pathlib import Path

import pytest
from e2b import Sandbox, Volume
from harness import Server, eventually, sh
from images import Image, layer
from leaks import expect_no_leak, settled_census
from model import EMPTY, ask, changed, keeper_template, sums

SERVER = Server(dict(os.environ))
LOG = Path(os.environ["AGENTENV_LOG"])
# One program is all the services, so any of them can list all points.
POINTS = SERVER.call("admin", "/v1/fault", {})
# The first words of those that cluster/faults_of_bucket.py covers, with the service that has them.
WITH_A_BUCKET = {"archive": "admin", "stub": "store"}
OURS = [point for point in POINTS if point.split(".")[0] not in WITH_A_BUCKET]
SEEDS = itertools.count(1)


@pytest.fixture(scope="module")
def template():
    return keeper_template(SERVER.create(), "keeper")


class Case:
    """One fault, and a sandbox with a pause behind it and changes since."""

    def __init__(self, point, kill, template):
        self.point, self.kill, self.content = point, kill, EMPTY
        self.sandbox = SERVER.create(template)
        self.path = f"/sandboxes/{self.sandbox.sandbox_id}"
        self.change()
        self.pause()
        self.sandbox.connect()
        self.change()

    def change(self):
        seed = next(SEEDS)
        self.content = changed(self.content, seed)
        assert ask(self.sandbox, seed) == sums(self.content)

    def pause(self):
        self.sandbox.pause()
        self.saved = [self.content]

    @contextlib.contextmanager
    def armed(self, role):
        """The fault must strike before this ends."""
        self.role, seen = role, LOG.stat().st_size
        SERVER.call(role, "/v1/fault", {"point": self.point, "kill": self.kill, "times": 1})
        pid = SERVER.pid_of(role)
        with contextlib.suppress(OSError):  # from the API service's death
            yield
        eventually(lambda: f"point={self.point}".encode() in LOG.read_bytes()[seen:], "the fault has struck", 30)
        if self.kill:
            eventually(lambda: not Path(f"/proc/{pid}/fd/0").exists(), "the process has died")
        SERVER.await_services()

    def expect_nothing_lost(self):
        """It has all its changes, or after the store's death those that were acknowledged, and can go on."""
        allowed = [self.content]
        if self.kill and self.role == "store":
            eventually(lambda: SERVER.listed()[self.sandbox.sandbox_id]["state"] != "running", "the loss is seen")
        if SERVER.listed()[self.sandbox.sandbox_id]["state"] == "lost":
            assert (self.kill, self.role) == (True, "store")
            SERVER.cli("rollback", self.sandbox.sandbox_id)
            allowed = self.saved
        found = ask(self.sandbox.connect())
        (self.content,) = (content for content in allowed if sums(content) == found)
        self.change()
        self.pause()
        assert ask(self.sandbox.connect()) == sums(self.content)


def pausing(case, role, _):
    with case.armed(role):
        if SERVER.request("POST", case.path + "/pause").status == 204:
            case.saved = [case.content]


def resuming(case, role, _):
    case.pause()
    with case.armed(role):
        SERVER.request("POST", case.path + "/connect", {"timeout": 3600})


def resuming_cold(case, role, _):
    """On a new store, which has nothing of the pause open or cached."""
    case.pause()
    SERVER.cached_memories()
    pid = SERVER.pid_of("store")
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not Path(f"/proc/{pid}/fd/0").exists(), "the store has died")
    SERVER.await_services()
    with case.armed(role):
        # Shown if the resume ends before it reaches the fault.
        print(SERVER.request("POST", case.path + "/connect", {"timeout": 3600}).body)


def collecting(case, role, _):
    """Of a snapshot that shares layers with the sandbox, and has one of its own."""
    (child,) = case.sandbox.fork(count=1, **SERVER.options)
    child.pause()
    eventually(lambda: SERVER.status()["slots"]["busy"] == 1, "the child's VM is gone")
    SERVER.cli("gc")
    with case.armed(role):
        child.kill()
        SERVER.run("gc")  # only this lists the whole store; it may be what the fault strikes


def compacting(case, role, _):
    with case.armed(role), contextlib.suppress(Exception):
        seen = LOG.stat().st_size
        while b"fault injected" not in LOG.read_bytes()[seen:]:
            case.saved.append(case.content)
            case.sandbox.create_snapshot(name="deep")
            case.saved = [case.content]
    case.saved = list(set(case.saved))
    SERVER.await_services()
    with SERVER.create("deep") as deepest:
        assert ask(deepest) == sums(case.content)
    Sandbox.delete_snapshot("deep", **SERVER.options)


def reclaiming(case, role, _):
    with case.armed(role):
        sh(case.sandbox, "yes | dd bs=64M count=1 iflag=fullblock of=/dev/null")


def on_an_image(prepare, *command):
    def scenario(case, role, registry):
        reference = Image(layer(("file", case.point.encode(), {}))).push(registry.address, "image")
        if prepare:
            SERVER.cli("pull", reference)
        with case.armed(role):
            SERVER.run(*(word.replace("REF", reference) for word in command))
        with SERVER.create(reference) as sandbox:
            assert sh(sandbox, "cat /file") == case.point
        SERVER.run("cache", "unpin", reference)
        if "pin" in command:  # a pin that failed must not stay in the file, where it would outlast its image
            SERVER.cli("cache", "clear", "--indexes")
            SERVER.cli("fsck")

    return scenario


def uploading(case, role, _):
    def ask_for_link():
        job = SERVER.request("POST", "/v3/templates", {"name": "upload"}).body
        return SERVER.request("GET", f"/templates/{job['templateID']}/files/abc").body

    path = ask_for_link()["url"].removeprefix(SERVER.env["E2B_API_URL"])
    with case.armed(role):
        assert SERVER.request("PUT", path, b"archive", {}).status == 500
    if ask_for_link()["present"]:
        assert [file.read_bytes() for file in (SERVER.data_dir / "uploads").iterdir()] == [b"archive"]
    SERVER.cli("template", "rm", "upload")


def on_a_volume(case, role, _):
    """What was acknowledged stays, a file is whole or absent, and a request that failed can be made again."""
    kept = Volume.create("kept")
    kept.write_file("/before", "before")
    with case.armed(role), contextlib.suppress(Exception):
        if case.point in ("volume.create", "volume.delete"):
            Volume.destroy(Volume.create("other").volume_id)
        elif case.point == "volume.sync":
            with SERVER.create(volume_mounts={"/mnt/kept": kept.name}) as writer:
                sh(writer, "printf during | dd of=/mnt/kept/written conv=fsync")
        else:
            kept.write_file("/during", "during")
    assert kept.read_file("/before") == "before"
    assert not kept.exists("/during") or kept.read_file("/during") == "during"
    kept.write_file("/during", "again", force=True)
    SERVER.cli("fsck")
    for volume in Volume.list():
        Volume.destroy(volume.volume_id)
    Volume.destroy(Volume.create("other").volume_id)
    SERVER.cli("gc")
    assert list((SERVER.data_dir / "volumes").iterdir()) == []


# By the first word of a point: the service that has it, and what leads through it.
SCENARIOS = {
    "capture": ("admin", pausing),
    "record": ("admin", pausing),
    "upload": ("admin", uploading),
    "layer": ("store", pausing),
    "manifest": ("store", pausing),
    "restore": ("admin", resuming),
    "view": ("store", resuming_cold),
    "reclaim": ("admin", reclaiming),
    "gc": ("admin", collecting),
    "delete": ("store", collecting),
    "compact": ("store", compacting),
    "pull": ("images", on_an_image(False, "pull", "REF")),
    "evict": ("images", on_an_image(True, "cache", "clear", "--indexes")),
    "volume": ("volumes", on_a_volume),
    "pin": ("images", on_an_image(True, "cache", "pin", "REF")),
}


@pytest.fixture(scope="module")
def baseline(template):
    return settled_census(SERVER)


@pytest.mark.parametrize(("fault", "point"), list(itertools.product(["kill", "error"], OURS)))
def test_a_fault_loses_nothing(point, fault, template, baseline, bare_registry):
    role, scenario = SCENARIOS[point.split(".")[0]]
    try:
        case = Case(point, fault == "kill", template)
        scenario(case, role, bare_registry)
        case.expect_nothing_lost()
    finally:
        SERVER.await_services()
        SERVER.kill_all()
    expect_no_leak(SERVER, baseline)


@pytest.mark.parametrize("fault", ["kill", "error"])
def test_a_fault_in_the_warming_after_a_pause_loses_nothing(fault, template, baseline):
    case = Case("view.warm", fault == "kill", template)
    with case.armed("store"):
        case.pause()
    case.expect_nothing_lost()
    SERVER.kill_all()
    expect_no_leak(SERVER, baseline)


def test_a_record_that_may_or_may_not_be_on_disk_ends_the_service(template):
    case, pid = Case("record.sync", False, template), SERVER.pid_of("admin")
    SERVER.call("admin", "/v1/fault", {"point": case.point, "times": 2})
    with pytest.raises(ConnectionError):
        SERVER.request("POST", case.path + "/pause")
    SERVER.await_successor(pid)
    case.expect_nothing_lost()
    assert SERVER.run("fsck").returncode == 0
    SERVER.kill_all()
