"""The tests of a single server, against three nodes behind a balancer. make test-cluster runs this."""

import subprocess
import sys
from pathlib import Path

import pytest

from cluster.site import HUB, balancer

E2E = Path(__file__).parent.parent
SUITES = ["agent", "proxy", "options", "lifecycle", "refusals", "builds", "history"]


@pytest.fixture(scope="module")
def env(site):
    # So few that each sandbox changes a node's tier, and the next goes elsewhere.
    with balancer(site.cluster("limits.max_running = 16\nsandbox.guest_timeout_seconds = 100")) as env:
        yield env | {"TEST_CLUSTER": HUB}  # where the nodes can reach a registry


@pytest.mark.parametrize("suite", SUITES)
def test_the_python_sdk(env, suite):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not slow", E2E / f"test_{suite}.py"]
    subprocess.run(command, env=env, check=True)


def test_the_javascript_sdk_and_the_cli(env):
    subprocess.run(["npm", "--prefix", E2E / "js", "test"], env=env, check=True)
