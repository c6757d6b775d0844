"""Memory and disk that a guest no longer uses go back to the host."""

import time

import pytest
from harness import MIB, eventually, fork, sh, upload_program
from model import check_ballast, start_ballast

TOUCH_AND_FREE = "yes | dd bs=128M count=1 iflag=fullblock of=/dev/null status=none"


def stored_by_a_pause(server, sandbox):
    sandbox.pause()
    eventually(lambda: server.status()["slots"]["busy"] == 0, "its VM is gone")
    return server.cost(sandbox)["storedBytes"]


@pytest.mark.firecracker
def test_freed_memory_and_deleted_files_are_left_out_of_a_pause(server, sandbox):
    start_ballast(sandbox)
    sh(sandbox, f"yes | head -c 64M >deleted; sync; rm deleted; {TOUCH_AND_FREE}")
    assert stored_by_a_pause(server, sandbox) < 48 * MIB
    check_ballast(sandbox.connect(), 3)


@pytest.mark.firecracker
@pytest.mark.slow
def test_freed_memory_comes_back_from_a_running_guest_and_live_memory_stays(server, sandbox):
    start_ballast(sandbox)
    (child,) = fork(sandbox, 1)
    for guest in (sandbox, child, sandbox):
        check_ballast(guest, 1)
        sh(guest, TOUCH_AND_FREE)
        peak = server.cost(guest)["memoryBytes"]
        eventually(lambda g=guest, peak=peak: server.cost(g)["memoryBytes"] < peak - 96 * MIB, "it has come back")
        check_ballast(guest, 2)
        before = time.time()
        assert before - 1 < float(sh(guest, "echo $EPOCHREALTIME")) < time.time() + 1
    # What was dropped and filled again is in the next capture.
    sandbox.pause()
    check_ballast(sandbox.connect())


@pytest.mark.firecracker
@pytest.mark.slow
def test_a_page_that_was_given_back_never_shows_a_relatives_bytes(server, sandbox):
    program = upload_program(sandbox, "physical.py")
    writer, reader = fork(sandbox, 2)
    for guest in (writer, reader):
        sh(guest, f"{program} fill {guest.sandbox_id} >/dev/null")
        peak = server.cost(guest)["memoryBytes"]
        eventually(lambda g=guest, peak=peak: server.cost(g)["memoryBytes"] < peak - 48 * MIB, "it has come back")
    sh(writer, f"{program} fill {writer.sandbox_id} >/dev/shm/kept")
    counts = [int(sh(guest, f"{program} count {writer.sandbox_id}", user="root")) for guest in (writer, reader)]
    assert (counts[0] > 1000, counts[1]) == (True, 0)


@pytest.mark.slow
def test_what_is_stored_follows_what_is_live(server, sandbox):
    for number in range(5):
        sh(
            sandbox.connect(),
            f"yes {number} | head -c 40M | tee /dev/shm/data | dd of=data bs=1M iflag=fullblock oflag=direct",
        )
        sandbox.pause()
    eventually(lambda: 80 * MIB < server.cost(sandbox)["storedBytes"] < 120 * MIB, "the old copies are gone")
    assert sh(sandbox.connect(), "cat data /dev/shm/data | uniq") == "4"
    sh(sandbox, "rm data /dev/shm/data")
    sandbox.pause()
    eventually(lambda: server.cost(sandbox)["storedBytes"] < 32 * MIB, "the last copy is gone")


@pytest.mark.slow
def test_a_disk_whose_free_blocks_were_left_out_is_whole(server, sandbox):
    write = "mkdir -p many; for n in $(seq {}); do yes $n | head -c $((n * 3000)) >many/$n; done; sync"
    sh(sandbox, write.format(160) + "; rm many/*[02468]")
    digest = sh(sandbox, "cat many/* | md5sum")
    before = server.layers()
    snapshot = sandbox.create_snapshot().snapshot_id
    assert server.stored_since(before) < 80 * MIB
    sandbox.pause(keep_memory=False)
    for restored in (sandbox.connect(), server.create(snapshot)):
        sh(restored, "echo 3 >/proc/sys/vm/drop_caches", user="root")
        assert sh(restored, "cat many/* | md5sum") == digest
        sh(restored, write.format(20))
        assert sh(restored, "cat /sys/fs/ext4/vdb/errors_count") == "0"


@pytest.mark.slow
def test_the_cache_of_an_idle_guest_follows(server, sandbox):
    digest = sh(sandbox, "yes | head -c 250M | tee data | md5sum; sync")
    peak = server.cost(sandbox)["memoryBytes"]
    eventually(lambda: server.cost(sandbox)["memoryBytes"] < peak - 128 * MIB, "it has come back", 300)
    assert sh(sandbox, "md5sum <data") == digest


@pytest.mark.slow
def test_reclaim_can_be_turned_off(server):
    with server.settings("sandbox.reclaim = false"):
        sandbox = server.create()
        sh(sandbox, TOUCH_AND_FREE)
        assert stored_by_a_pause(server, sandbox) > 128 * MIB


def test_top_and_the_metrics_show_what_a_sandbox_costs(server, sandbox):
    cost = server.cost(sandbox)
    assert (cost["memoryBytes"] > MIB, cost["cpuSeconds"] > 0, cost["asleep"]) == (True, True, False)
    assert "HOST RAM" in server.cli("top")
    assert sandbox.sandbox_id.encode() not in server.request("GET", "/metrics").body
    series = f'agentenv_sandbox_memory_bytes{{sandbox="{sandbox.sandbox_id}",team="default"}}'
    assert series.encode() in server.request("GET", "/metrics?sandboxes").body
