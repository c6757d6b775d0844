"""The example for RL on a real project: toolz, as Debian ships it with its tests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import sh
from images import Image, packed

EXAMPLE = Path(__file__).parents[1] / "examples/rollouts/rollouts.py"


@pytest.mark.slow
def test_only_the_right_patch_passes_the_tests_of_a_real_project(server, tmp_path):
    system = Path(os.environ["AGENTENV_CACHE"]) / "toolz.tar"
    if not system.exists():
        pytest.skip("scripts/install-deps rollouts makes the image")
    # In the lab host, several busy guests on its one emulated CPU get almost nothing done.
    layout = Image(packed(system.read_bytes())).as_layout(tmp_path / "toolz")
    server.cli("pull", layout, "--name", "toolz", "--cpus", "1")
    command = [sys.executable, EXAMPLE, "--task", "toolz", "--template", "toolz", "--parallel", str(os.cpu_count())]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0
    assert re.findall(r"reward (\S+)", done.stdout) == ["0.00", "0.00", "1.00", "0.00"]
    # A wrong patch loses by the few tests that meet the bug, and not because the suite could not run.
    assert len(re.findall(r"tests of attempt [013]: [12] failed, 1\d\d passed", done.stdout)) == 3
    assert server.listed() == {}
    sh(server.create("best"), "cmp repo/toolz/itertoolz.py /usr/lib/python3/dist-packages/toolz/itertoolz.py")
    server.kill_all()
    assert server.request("DELETE", "/templates/toolz").status == 204
