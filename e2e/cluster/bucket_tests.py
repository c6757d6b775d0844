"""A host on its own with a bucket, and how it becomes a node. make test-cluster runs this."""

import hashlib
import random

from e2b import Sandbox
from harness import MIB, eventually, sh
from images import Image, layer
from model import EMPTY, ask, changed, keeper_template, sums

SMALL = 'cache.max_size = "96MiB"\nsandbox.guest_timeout_seconds = 100\n[s3]\nmax_local_size = "1MiB"'


def start(node):
    node.start()
    node.env["E2B_API_KEY"] = node.local("key", "create", "--team", "default", "--role", "admin")


def pause_and_upload(node, sandbox):
    sandbox.pause()
    eventually(lambda: node.info(sandbox.sandbox_id)["uploaded"], "its upload is complete")


def collect(node):
    """Tests call this in a loop, which must not keep the uploads under way from finishing."""
    return node.run("gc").returncode == 0


def refusal(node):
    node.kill()
    node.launch()
    node.daemon.process.wait(60)
    node.daemon.process = None
    return node.daemon.log.read_text().splitlines()[-1]


def test_snapshots_and_imports_leave_the_disk_and_come_back_through_the_cache(site, tmp_path):
    node = site.node("lone")
    node.configure(SMALL, bucket="lone")
    start(node)
    data = random.Random(1).randbytes(24 * MIB)
    node.local("pull", Image(layer(("data", data, {}))).as_layout(tmp_path / "image"), "--name", "imported")
    boxes, expected = [node.create() for _ in range(3)], []
    for sandbox in boxes:
        expected.append(sh(sandbox, "head -c 32M /dev/urandom | tee /dev/shm/kept kept | md5sum"))
        pause_and_upload(node, sandbox)
    eventually(lambda: collect(node) and node.cache()["localBytes"] < 8 * MIB, "the imports have left")
    eventually(lambda: sum(node.layers().values()) < 8 * MIB, "the layers have left")
    assert node.run("fsck").returncode == 0

    node.kill()
    node.start()
    for sandbox, md5 in zip(boxes, expected, strict=True):
        script = "sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >&2; md5sum </dev/shm/kept; md5sum <kept"
        assert sh(sandbox.connect(), script).splitlines() == [md5] * 2
        assert node.cache()["bytes"] <= 96 * MIB
        pause_and_upload(node, sandbox)

    with node.create("imported") as sandbox:
        assert sh(sandbox, "md5sum </data").split()[0] == hashlib.md5(data).hexdigest()

    node.local("cache", "clear")
    eventually(lambda: collect(node) and sum(node.layers().values()) < 8 * MIB, "the layers have left again")
    site.s3.kill()
    assert node.request("POST", f"/sandboxes/{boxes[0].sandbox_id}/connect").status == 503
    site.s3.start()
    eventually(lambda: node.run("resume", boxes[0].sandbox_id).returncode == 0, "the bucket serves again")
    assert sh(boxes[0], "md5sum <kept") == expected[0]

    most = len(site.s3.keys("lone/chunks/"))
    node.kill_all()
    eventually(lambda: collect(node) and len(site.s3.keys("lone/chunks/")) < most - 3 * 2 * 64, "they are swept")

    node.configure()
    assert "need their [s3] section back" in refusal(node)
    node.configure(SMALL, bucket="elsewhere")
    node.start()
    assert "in another bucket" in node.run("gc").stderr
    node.kill()

    other = site.node("other")
    other.configure(bucket="lone")
    start(other)
    assert "in use by another server" in other.run("gc").stderr
    other.kill()


def test_hosts_join_with_their_data(site):
    founder, joiner = site.node("founder"), site.node("joiner")
    founder.configure(SMALL, bucket="joined")
    joiner.configure()
    paused = []
    for seed, node in enumerate((founder, joiner), 1):
        start(node)
        node.local("team", "create", node.name)
        sandbox = node.create()
        keeper_template(sandbox, "keeper")
        sandbox = node.create("keeper")
        ask(sandbox, seed)
        sandbox.create_snapshot(name="same")
        sandbox.pause()
        paused.append(sandbox.sandbox_id)
    eventually(lambda: founder.run("gc") and sum(founder.layers().values()) < 8 * MIB, "the founder needs its bucket")
    running = joiner.create("same")

    for node in (founder, joiner):
        node.configure(bucket="joined", cluster="joined")
        node.crash()
        eventually(node.healthy, f"{node.name} has joined")
        node.cli("gc")
    assert {"founder", "joiner"} < set(founder.cli("team", "ls", "--quiet").split())
    assert ask(Sandbox.connect(running.sandbox_id, **founder.options)) == sums(changed(EMPTY, 2))
    eventually(lambda: all(founder.info(name)["uploaded"] for name in paused), "both are uploaded")
    joiner.kill()
    founder.env["E2B_API_KEY"] = joiner.env["E2B_API_KEY"]
    for seed, (name, tag) in enumerate(zip(paused, ("default", "default-joiner"), strict=True), 1):
        assert ask(Sandbox.connect(name, **founder.options)) == sums(changed(EMPTY, seed))
        assert ask(founder.create(f"same:{tag}")) == sums(changed(EMPTY, seed))
    founder.configure(bucket="joined")
    assert "need their [cluster] section back" in refusal(founder)
