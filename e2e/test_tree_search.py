"""The example of a best-first search over snapshots."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PATIENCE, eventually

pytestmark = pytest.mark.frameworks

EXAMPLE = [sys.executable, Path(__file__).parents[1] / "examples/tree_search/tree_search.py"]


def snapshots(server):
    return server.request("GET", "/snapshots").body


def test_the_search_backs_up_from_a_dead_end_and_counts_what_it_saved(server):
    done = subprocess.run(EXAMPLE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0  # so each replay has given the same state as its snapshot
    expanded = re.findall(r"^from (.*?) +\d+ instructions", done.stdout, re.M)
    assert expanded == ["no index", "wide", "customer", "customer + product"]
    assert "found: customer + product + day\n" in done.stdout

    tried = [path.split(" + ") for path in re.findall(r"^ +(\w.*?) +\d+ instructions", done.stdout, re.M)]
    costs = {
        title: (int(loads), int(steps), float(seconds))
        for title, loads, steps, seconds in re.findall(r"^(.*?) +(\d+) loads +(\d+) steps +(\S+) s$", done.stdout, re.M)
    }
    searched, replayed = costs["with checkpoints"], costs["with replays"]
    assert searched[:2] == (1, len(tried))
    assert replayed[:2] == (1 + len(tried), sum(map(len, tried)))
    assert costs["saved"] == pytest.approx([b - a for a, b in zip(searched, replayed, strict=True)], abs=0.16)
    assert (server.listed(), snapshots(server)) == ({}, [])


@pytest.mark.parametrize("mishap", ["signal", "sandbox killed"])
def test_a_search_that_fails_leaves_nothing(server, mishap):
    with subprocess.Popen(EXAMPLE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as search:
        eventually(lambda: len(snapshots(server)) >= 2, "the search has checkpoints")
        if mishap == "signal":
            search.send_signal(signal.SIGTERM)
        else:
            eventually(lambda: server.kill_all() or search.poll() is not None, "the search loses a sandbox")
        complaint = search.communicate(timeout=PATIENCE)[1]
    assert search.returncode == 1
    assert ("stopped" if mishap == "signal" else "Exception") in complaint
    assert (server.listed(), snapshots(server)) == ({}, [])
