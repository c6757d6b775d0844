"""Three nodes, and what fails under them. make test-cluster runs this."""

import contextlib
import json
import os
import signal
import ssl
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from e2b import Sandbox
from harness import MIB, eventually, fork, sh, spawn
from images import Image, layer
from model import EMPTY, ask, changed, keeper_template, sums
from registries import Registry

from cluster.site import ETCD_PORT, HUB, PEER_PORT, S3_PORT, issue

SETTINGS = "limits.max_running = 4\nlimits.queue_seconds = 1\nsandbox.guest_timeout_seconds = 100"
COUNTER = "n=0; while :; do echo $((n += 1)) >/dev/shm/next; mv /dev/shm/next /dev/shm/count; sleep 0.2; done"


@pytest.fixture(scope="module")
def all_nodes(site):
    nodes = site.cluster(SETTINGS)
    keeper_template(nodes[0].create(), "keeper")
    return nodes


def states(node):
    return {n["name"]: n["state"] for n in json.loads(node.cli("nodes", "--json"))}


def await_whole(nodes):
    for node in nodes:
        eventually(node.healthy, f"{node.name} serves")
    eventually(lambda: "lost" not in states(nodes[0]).values(), "all are back")
    for node in nodes:
        eventually(lambda node=node: node.run("gc").returncode == 0, f"{node.name} has etcd and the bucket")


@pytest.fixture
def nodes(site, all_nodes):
    yield all_nodes
    for daemon in (site.etcd, site.s3):
        if not daemon.process:
            daemon.start()
    for node in all_nodes:
        node.heal()
        if not node.daemon.process:
            node.launch()
    await_whole(all_nodes)
    for node in all_nodes:
        node.cli("node", "undrain", node.name)
    all_nodes[0].kill_all()


def create_on(node, nodes, template="keeper", **options):
    """Placement has no other choice while the rest are drained, which moves what they run."""
    others = [other for other in nodes if other is not node]
    for other in others:
        node.cli("node", "drain", other.name)
    sandbox = node.create(template, **options)
    for other in others:
        node.cli("node", "undrain", other.name)
    assert node.info(sandbox.sandbox_id)["node"] == node.name
    return sandbox


def through(node, sandbox):
    return Sandbox.connect(sandbox.sandbox_id, timeout=3600, **node.options)


def pause_and_upload(node, sandbox):
    sandbox.pause()
    eventually(lambda: node.info(sandbox.sandbox_id)["uploaded"], "its upload is complete")


def await_state(node, sandbox, state):
    eventually(lambda: node.info(sandbox.sandbox_id)["state"] == state, f"it is {state}")
    return node.info(sandbox.sandbox_id)


def traffic(node, sandbox):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    return node.request("GET", "/health", headers=headers).status


def test_any_node_answers_for_all(nodes):
    a, b, c = nodes
    made = [node.create("keeper") for node in nodes]
    # They need not be spread evenly: the nodes report this one machine's free memory, each at a moment of its own.
    owners = [a.info(s.sandbox_id)["node"] for s in made]
    assert a.listed() == b.listed() == c.listed()
    assert all(ask(through(node, s)) == sums(EMPTY) for node in nodes for s in made)
    running = {n["name"]: n["running"]["sandboxes"] for n in b.request("GET", "/nodes").body}
    assert running == {name: owners.count(name) for name in "abc"}
    once = {"X-API-Key": a.env["E2B_API_KEY"], "Idempotency-Key": "once"}
    answers = [node.request("POST", "/sandboxes", {"templateID": "keeper"}, once).body for node in nodes]
    assert len({answer["sandboxID"] for answer in answers}) == 1
    assert "in use" in c.run("template", "rm", "keeper").stderr


def test_teams_keys_and_quotas_are_those_of_the_cluster(nodes):
    a, b, c = nodes
    a.cli("team", "create", "small", "--sandboxes", "2")
    key = {"X-API-Key": b.cli("key", "create", "--team", "small", "--role", "member")}
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda n: n.request("POST", "/v2/sandboxes", {"templateID": "base"}, key), nodes * 2))
    assert sorted(reply.status for reply in replies) == [201] * 2 + [429] * 4
    assert [node.request("GET", "/nodes", headers=key).status for node in nodes] == [403] * 3
    ours = a.create("keeper")
    assert [n.request("GET", f"/sandboxes/{ours.sandbox_id}", headers=key).status for n in nodes] == [404] * 3
    for node in nodes:  # only other nodes can speak for a caller
        forged = {"Agentenv-Via": json.dumps({"who": {"Team": "default", "Role": "admin", "Local": True}})}
        assert node.request("GET", "/v2/sandboxes", headers=forged).status == 401
    a.local("rm", *(reply.body["sandboxID"] for reply in replies if reply.status == 201))
    c.cli("key", "revoke", c.cli("key", "ls", "--team", "small", "--quiet"))
    assert [node.request("GET", "/v2/sandboxes", headers=key).status for node in nodes] == [401] * 3


def test_a_sandbox_that_moves_keeps_its_volume_and_its_history_and_can_be_compared(nodes):
    a, _, c = nodes
    volume = a.request("POST", "/volumes", {"name": "shared"}).body
    source = a.create(volume_mounts={"/mnt/data": "shared"})
    (mover,) = source.fork(count=1)
    source.kill()
    sh(mover, "echo first | tee /mnt/data/log >mine")
    saved = a.cli("snapshot", "create", mover.sandbox_id)
    # After two moves, it has run on at least one node that does not have the volume.
    for _ in range(2):
        a.cli("node", "drain", a.info(mover.sandbox_id)["node"])
        sh(through(a, mover), "echo moved | tee -a /mnt/data/log >>mine")
    for node in nodes:
        assert node.cli("history", "--no-output", mover.sandbox_id).count("$ echo") == 3
        assert node.cli("diff", mover.sandbox_id, saved) == "C /home/user/mine"
        assert node.cli("diff", mover.sandbox_id) == "A /home/user/mine"
        token = {"Authorization": "Bearer " + volume["token"]}
        read = node.request("GET", f"/volumecontent/{volume['volumeID']}/file?path=/log", headers=token)
        assert read.body == b"first\nmoved\nmoved\n"
    c.cli("rm", mover.sandbox_id)
    assert all("killed" in node.run("exec", mover.sandbox_id, "true").stderr for node in nodes)
    c.cli("volume", "rm", "shared")
    c.cli("snapshot", "rm", saved)


def test_only_a_certificate_from_the_ca_opens_a_nodes_port(site, nodes):
    def call(name):
        context = ssl.create_default_context(cafile=site.work / "ca.pem")
        if name:
            context.load_cert_chain(site.work / f"{name}.pem", site.work / f"{name}.key")
        urllib.request.urlopen(f"https://{nodes[0].address}:{PEER_PORT}/", context=context)

    issue(site.work, "stranger", HUB, ca="other")
    for name, words in ((None, "required|EOF|reset"), ("stranger", "unknown ca|EOF|reset"), ("b", "HTTP Error 503")):
        with pytest.raises(OSError, match=words):
            call(name)


def test_a_create_that_was_given_up_at_a_gateway_leaves_nothing_on_its_node(nodes):
    a, b, c = nodes
    for node in (a, c):
        a.cli("node", "drain", node.name)
    store = b.pid_of("store")
    os.kill(store, signal.SIGSTOP)
    try:
        with pytest.raises(Exception, match=r"(?i)time"):
            Sandbox.create("keeper", **a.options | {"request_timeout": 2})
    finally:
        os.kill(store, signal.SIGCONT)
    repeated = a.create("keeper")
    eventually(lambda: b.status()["slots"]["busy"] == 1, "the first VM is gone")
    assert list(c.listed()) == [repeated.sandbox_id]


def test_forks_stay_beside_their_source_and_then_spill(nodes):
    a = nodes[0]
    source = create_on(a, nodes)
    content = sums(changed(EMPTY, 7))
    assert ask(source, 7) == content
    children = fork(source, 5)
    assert [a.info(child.sandbox_id)["node"] for child in children].count("a") == 3
    assert all(ask(child) == content for child in children)


def test_a_layer_is_streamed_once_for_the_cluster(nodes, tmp_path):
    data = subprocess.check_output(["head", "-c", "48M", "/dev/urandom"])
    with Registry(tmp_path, address=f"{HUB}:5000") as registry:
        reference = Image(layer(("large", data, {}), ("small", b"found", {}))).push(registry.address, "image")
        sent = []
        for node in nodes[:2]:
            before = registry.sent()
            with create_on(node, nodes, reference) as sandbox:
                assert sh(sandbox, "cat /small") == "found"
            sent.append(registry.sent() - before)
    print(f"sent to the first node {sent[0] / MIB:.1f} MiB, to the second {sent[1] / MIB:.1f} MiB")
    assert sent[0] > 48 * MIB > 2 * sent[1]


def test_a_drain_loses_none_and_holds_their_traffic(nodes):
    a, b, _ = nodes
    first = create_on(a, nodes)
    boxes = [first, *fork(first, 2)]
    for seed, sandbox in enumerate(boxes, 1):
        ask(sandbox, seed)
    boxes[2].pause()
    stop, seen = threading.Event(), []

    def keep_calling():
        while not stop.wait(0.05):
            seen.append(traffic(b, first))

    with ThreadPoolExecutor() as pool:
        calling = pool.submit(keep_calling)
        b.cli("node", "drain", "a")
        stop.set()
        calling.result()
    assert seen.count(204) >= len(seen) - 1 > 0  # one can be under way at the pause
    assert (states(b)["a"], a.status()["running"]) == ("draining", 0)
    assert [b.info(s.sandbox_id)["state"] for s in boxes] == ["running", "running", "paused"]
    a.kill()
    for seed, sandbox in enumerate(boxes, 1):
        assert ask(through(b, sandbox)) == sums(changed(EMPTY, seed))


def test_a_restart_of_the_api_service_is_no_loss_and_requests_wait_for_it(nodes):
    a, b, _ = nodes
    sandbox = through(b, create_on(a, nodes))
    ask(sandbox, 3)
    subprocess.run(["kill", "-KILL", str(a.pid_of("admin"))], check=True)
    eventually(lambda: traffic(b, sandbox) == 204, "it answers")
    assert (ask(sandbox), b.info(sandbox.sandbox_id)["node"]) == (sums(changed(EMPTY, 3)), "a")


def test_a_partition_and_its_healing_leave_one_owner(nodes):
    a, b, _ = nodes
    taken = create_on(a, nodes)
    left, paused, killed = fork(taken, 3)
    ask(taken, 1)
    pause_and_upload(a, taken)
    pause_and_upload(a, paused)
    assert [ask(taken.connect(), 2), ask(left, 5)] == [sums(changed(changed(EMPTY, 1), 2)), sums(changed(EMPTY, 5))]

    a.cut(ETCD_PORT, PEER_PORT, S3_PORT)
    assert await_state(b, taken, "lost")["reason"] == "its node a was lost"
    assert "its node a was lost" in b.request("GET", f"/sandboxes/{left.sandbox_id}").body["message"]
    b.cli("rollback", taken.sandbox_id)
    assert (traffic(a, taken), traffic(b, taken)) == (503, 204)
    assert ask(through(b, paused)) == sums(EMPTY)
    assert a.request("POST", f"/sandboxes/{paused.sandbox_id}/connect").status == 503
    b.cli("rm", killed.sandbox_id)

    a.heal()
    await_whole(nodes)
    for node in nodes:
        assert ask(through(node, taken)) == sums(changed(EMPTY, 1))
    assert ask(left) == sums(changed(EMPTY, 5))  # nobody had acted on its loss
    assert {name: s["node"] == "a" for name, s in a.listed().items()} == {
        **{taken.sandbox_id: False, paused.sandbox_id: False, left.sandbox_id: True}
    }
    eventually(lambda: a.status()["slots"]["busy"] == 1, "the other VMs are gone")
    assert sum(node.status()["running"] for node in nodes) == 3


def test_a_minority_with_etcd_takes_nothing_that_runs(nodes):
    a, b, c = nodes
    sandbox = create_on(a, nodes)
    pause_and_upload(a, sandbox)
    sandbox.connect()
    for node in (a, b):
        node.cut(ETCD_PORT)
    await_state(c, sandbox, "lost")
    eventually(lambda: states(c)["b"] == "lost", "c would not pass the request to b")
    assert "may still be running on a" in c.run("rollback", sandbox.sandbox_id).stderr
    assert traffic(a, sandbox) == 204


def test_without_etcd_what_runs_goes_on(site, nodes):
    a, b, _ = nodes
    running = through(b, create_on(a, nodes))
    paused, pausing, killed = fork(running, 3)
    paused.pause()
    site.etcd.kill()
    for path, body in (("/sandboxes", {"templateID": "base"}), (f"/sandboxes/{paused.sandbox_id}/connect", {})):
        reply = b.request("POST", path, body)
        assert (reply.status, "etcd" in reply.body["message"]) == (503, True)
    assert "etcd" in b.run("team", "create", "late").stderr
    pausing.pause()
    killed.kill()
    sh(running, "sleep 20")  # past any lease
    a.crash()
    eventually(lambda: traffic(a, running) == 204, "the new process has its jury's word")
    assert ask(running, 4) == sums(changed(EMPTY, 4))

    site.etcd.start()
    await_whole(nodes)
    assert [(b.info(s.sandbox_id) or {}).get("state") for s in (running, pausing, killed)] == [
        *("running", "paused", None)
    ]
    assert ask(pausing.connect()) == sums(EMPTY)


def test_what_was_done_without_etcd_outlasts_a_restart(site, nodes):
    a, b, _ = nodes
    killed = create_on(a, nodes)
    killed_unsaved, pausing, retimed = fork(killed, 3)
    pause_and_upload(a, killed)
    killed.connect()
    site.etcd.kill()
    killed.kill()
    killed_unsaved.kill()
    pausing.pause()
    retimed.set_timeout(7200)
    deadline = retimed.get_info().end_at
    assert [a.request("GET", f"/sandboxes/{s.sandbox_id}").status for s in (killed, killed_unsaved)] == [404] * 2
    assert {name: s["state"] for name, s in a.listed().items()} == {
        **{pausing.sandbox_id: "paused", retimed.sandbox_id: "running"}
    }
    a.crash()

    site.etcd.start()
    await_whole(nodes)
    for node in nodes:
        assert {name: s["state"] for name, s in node.listed().items()} == {
            **{pausing.sandbox_id: "paused", retimed.sandbox_id: "running"}
        }
        assert node.request("POST", f"/sandboxes/{killed.sandbox_id}/rollback").status == 404
    assert datetime.fromisoformat(b.info(retimed.sandbox_id)["endAt"]) == deadline


def test_without_the_bucket_what_runs_goes_on(site, nodes):
    a, b, _ = nodes
    sandbox = through(b, create_on(a, nodes))
    ask(sandbox, 1)
    pause_and_upload(b, sandbox)
    ask(sandbox.connect(), 2)
    site.s3.kill()
    reply = b.request("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots")
    assert (reply.status, "bucket" in reply.body["message"]) == (503, True)
    assert "stays" in b.run("node", "drain", "a").stderr
    assert ask(sandbox) == sums(changed(changed(EMPTY, 1), 2))
    sandbox.pause()
    assert b.info(sandbox.sandbox_id)["uploaded"] is False

    a.kill()
    assert "before its pause had been uploaded" in await_state(b, sandbox, "lost")["reason"]
    assert b.request("POST", f"/sandboxes/{sandbox.sandbox_id}/rollback").status == 503
    site.s3.start()
    eventually(lambda: b.run("rollback", sandbox.sandbox_id).returncode == 0, "the bucket serves again")
    assert ask(sandbox) == sums(changed(EMPTY, 1))


def test_sweeps_beside_writers_take_only_garbage(site, nodes):
    a, b, c = nodes
    before, stop = set(site.s3.keys("all/chunks/")), threading.Event()

    def sweep(node):
        while not stop.is_set():
            node.cli("gc")
            stop.wait(1)

    sandbox, content = create_on(a, nodes), EMPTY
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as undo:
        undo.callback(stop.set)
        sweeps = [pool.submit(sweep, node) for node in nodes]
        for seed, node in enumerate(nodes * 2, 1):
            content = changed(content, seed)
            assert ask(sandbox, seed) == sums(content)
            owner = node.info(sandbox.sandbox_id)["node"]
            node.cli("node", "drain", owner)
            node.cli("node", "undrain", owner)
    for task in sweeps:
        task.result()
    for node in nodes:
        node.local("cache", "clear")
    sh(sandbox, "sync; echo 3 >/proc/sys/vm/drop_caches", user="root")
    assert ask(sandbox) == sums(content)
    sandbox.kill()

    def swept():
        for node in (a, b, c):
            node.cli("gc")
        return set(site.s3.keys("all/chunks/")) <= before

    eventually(swept, "nothing of it is left")
    assert ask(c.create("keeper")) == sums(EMPTY)


def test_the_writes_to_etcd_of_each_operation(site, nodes):
    def cost(operation):
        before = site.etcd.revision()
        operation()
        return site.etcd.revision() - before

    a = nodes[0]
    sandbox = create_on(a, nodes)
    costs = {
        "get": cost(sandbox.get_info),
        "command": cost(lambda: sh(sandbox, "true")),
        "timeout": cost(lambda: sandbox.set_timeout(3000)),
        "pause and upload": cost(lambda: pause_and_upload(a, sandbox)),
        "resume": cost(sandbox.connect),
        "fork of 2": cost(lambda: fork(sandbox, 2)),
        "snapshot": cost(sandbox.create_snapshot),
        "kill": cost(sandbox.kill),
    }
    print(costs)
    # A node's own news can fall into any of them.
    for found, least in zip(costs.values(), (0, 0, 1, 2, 1, 2, 3, 1), strict=True):
        assert least <= found <= least + 3, costs


def test_a_paused_sandbox_counts_on_after_its_node_and_disk_are_gone(nodes):
    a, b, c = nodes
    counting = create_on(a, nodes, "base")
    (running,) = fork(counting, 1)
    sh(counting, "head -c 200M /dev/urandom >/dev/shm/ballast")
    ballast = sh(counting, "tail -c 1M /dev/shm/ballast | md5sum")
    spawn(counting, COUNTER)
    reached = int(eventually(lambda: sh(counting, "cat /dev/shm/count || true"), "it counts"))
    pause_and_upload(a, counting)
    a.kill()
    a.replace_disk()
    for node in (b, c):
        node.local("cache", "clear")
    before = sum(node.cache()["bucketBytes"] for node in (b, c))

    counting = through(b, counting)
    eventually(lambda: int(sh(counting, "cat /dev/shm/count")) > reached + 10, "it has counted on")
    fetched = sum(node.cache()["bucketBytes"] for node in (b, c)) - before
    cached = max(node.cache()["bytes"] for node in (b, c))
    print(f"fetched {fetched / MIB:.1f} MiB, which unpack to under {cached / MIB:.1f} MiB, of a guest of 512 MiB")
    assert 0 < fetched < cached < 512 * MIB / 3
    assert sh(counting, "tail -c 1M /dev/shm/ballast | md5sum") == ballast
    assert await_state(b, running, "lost")["reason"] == "its node a was lost"
    refused = c.request("POST", f"/sandboxes/{running.sandbox_id}/connect", {})
    assert (refused.status, "its node a was lost" in refused.body["message"]) == (404, True)

    assert "is alive" in b.run("node", "remove", "c").stderr
    b.cli("node", "remove", "a")
    a.start()
    assert states(c) == dict.fromkeys("abc", "ready")
    assert a.run("fsck").returncode == b.run("fsck").returncode == 0
    assert int(sh(through(a, counting), "cat /dev/shm/count")) > reached
