"""Unmodified Harbor on the example task. make test-harbor runs this."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from building import delete_templates
from images import Image, guest_file, packed

pytestmark = pytest.mark.harbor

REPO = Path(__file__).parent.parent


def rewards(task, jobs, trials):
    command = [REPO / ".tools/harbor/bin/harbor", "run", "-p", task, "-a", "oracle", "-e", "e2b", "-o", jobs]
    command += ["--job-name", "job", "-k", str(trials), "-n", str(trials)]
    subprocess.run(command, env=os.environ | {"HARBOR_TELEMETRY": "0", "HOME": str(jobs.parent)}, check=True)
    results = [json.loads(path.read_text()) for path in jobs.glob("job/*/result.json")]
    assert [result["exception_info"] for result in results] == [None] * trials
    return [result["verifier_result"]["rewards"]["reward"] for result in results]


def test_the_oracle_gets_1_and_a_wrong_solution_0(server, registry, tmp_path):
    Image(packed(guest_file("base.tar").read_bytes())).push(registry.address, "library/python", "3.13-slim")
    task = Path(shutil.copytree(REPO / "examples/harbor/intervals", tmp_path / "intervals"))
    with server.settings(f'registries.mirrors = {{ "docker.io" = ["{registry.address}"] }}'):
        assert rewards(task, tmp_path / "right", 4) == [1] * 4
        (template,) = (t for t in server.request("GET", "/templates").body if t["aliases"] != ["base"])
        assert template["buildCount"] == 1
        (task / "solution/solve.sh").write_text("#!/bin/sh\nsed -i 's/in intervals:/in sorted(intervals):/' /app/*.py")
        assert rewards(task, tmp_path / "wrong", 1) == [0]
        assert server.listed() == {}
        delete_templates(server)
