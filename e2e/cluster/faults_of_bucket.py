"""A kill and an I/O error at each fault point that needs a bucket. make test-faults runs this."""

import itertools

import pytest
from faults import POINTS, WITH_A_BUCKET
from harness import eventually
from model import EMPTY, ask, changed, keeper_template, sums


@pytest.fixture(scope="module")
def node(site):
    node = site.node("lone")
    node.configure('[s3]\nmax_local_size = "1"', bucket="lone")
    node.start()
    node.env["E2B_API_KEY"] = node.local("key", "create", "--team", "default")
    keeper_template(node.create(), "keeper")
    return node


OURS = [point for point in POINTS if point.split(".")[0] in WITH_A_BUCKET]


@pytest.mark.parametrize(("fault", "point"), list(itertools.product(["kill", "error"], OURS)))
def test_a_fault_loses_nothing(site, node, fault, point):
    def settled():
        return node.run("gc").returncode == 0 and not any(size > 4096 for size in new_layers().values())

    def new_layers():
        return {name: size for name, size in node.layers().items() if name not in before}

    eventually(lambda: node.run("gc").returncode == 0, "all is quiet")
    sandbox, seen = node.create("keeper"), node.daemon.log.stat().st_size
    before, content = node.layers(), sums(changed(EMPTY, 9))
    assert ask(sandbox, 9) == content
    node.call(WITH_A_BUCKET[point.split(".")[0]], "/v1/fault", {"point": point, "kill": fault == "kill", "times": 1})
    sandbox.pause()
    eventually(lambda: f"point={point}".encode() in node.daemon.log.read_bytes()[seen:], "the fault has struck", 60)
    eventually(settled, "its layers have left the disk")
    node.await_services()
    node.local("cache", "clear")
    assert ask(sandbox.connect()) == content
    assert node.run("fsck").returncode == 0
    sandbox.kill()
