import os

import pytest
from harness import PATIENCE, Server


def pytest_configure(config):
    # Without these the SDK would call E2B's cloud.
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_DOMAIN", "AGENTENV_PREPARED"):
        if name not in os.environ:
            raise pytest.UsageError(f"{name} is not set: run the tests through scripts/with-server")


def pytest_report_header():
    status = Server(dict(os.environ)).status()
    return f"agentenv: {status['vmm']['vmm']} {status['vmm']['version']}, {status['supervisor']} supervisor"


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(PATIENCE * (100 if os.environ.get("TEST_FULL") else 5)))


@pytest.fixture
def server():
    server = Server(dict(os.environ))
    yield server
    server.kill_all()
    for snapshot in server.request("GET", "/snapshots").body:
        server.request("DELETE", f"/templates/{snapshot['snapshotID']}")


@pytest.fixture
def sandbox(server):
    return server.create()
