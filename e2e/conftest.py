import os

import pytest
from harness import PATIENCE, Server
from panics import check_no_panic
from registries import Registry, gateway_to


def pytest_configure(config):
    # Without these the SDK would call E2B's cloud.
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_DOMAIN", "AGENTENV_PREPARED"):
        if name not in os.environ:
            raise pytest.UsageError(f"{name} is not set: run the tests through scripts/with-server")


def pytest_report_header():
    status = Server(dict(os.environ)).status()
    return f"agentenv: {status['vmm']['vmm']} {status['vmm']['version']}, {status['supervisor']} supervisor"


def pytest_addoption(parser):
    parser.addoption("--half", type=int, choices=(0, 1), help="run every other test, from the first or the second")


def pytest_collection_modifyitems(config, items):
    if (half := config.getoption("--half")) is not None:
        items[:] = items[half::2]
    for item in items:
        item.add_marker(pytest.mark.timeout(PATIENCE * (100 if os.environ.get("TEST_FULL") else 5)))


def one_host(*_, **__):
    pytest.skip("from here on it needs the host itself, and a cluster has several")


class Cluster(Server):
    settings = crash = status = layers = vmms = pid_of = cache = one_host
    data_dir = property(one_host)


@pytest.fixture(autouse=True)
def no_panic():
    with open(os.environ["AGENTENV_LOG"], errors="replace") as log:
        log.seek(0, os.SEEK_END)
        yield
        check_no_panic(log.read())


@pytest.fixture
def server():
    server = (Cluster if "TEST_CLUSTER" in os.environ else Server)(dict(os.environ))
    with open(os.environ["AGENTENV_LOG"]) as log:
        log.seek(0, os.SEEK_END)
        yield server
        # pytest shows this for a test that fails.
        print("".join(line for line in log if "level=INFO" not in line or "console: " in line), end="")
    server.kill_all()
    for snapshot in server.request("GET", "/snapshots").body:
        server.request("DELETE", f"/templates/{snapshot['snapshotID']}")


@pytest.fixture
def sandbox(server):
    return server.create()


@pytest.fixture
def bare_registry(tmp_path):
    with Registry(tmp_path) as registry:
        yield registry


@pytest.fixture
def registry(server, bare_registry):
    yield bare_registry
    server.kill_all()
    server.cli("cache", "clear", "--indexes")


@pytest.fixture
def gateway(registry):
    with gateway_to(registry) as gateway:
        yield gateway
