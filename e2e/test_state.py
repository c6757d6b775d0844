"""Faults that sandboxes which pause and fork are prone to. TEST_FULL=1 runs each at its full count."""

import contextlib
import ctypes
import hashlib
import mmap
import os
import signal
import statistics
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, SandboxQuery
from harness import MIB, PATIENCE, count, eventually, fork, sh, spawn, upload_program
from model import check_ballast, start_ballast


def start_churn(sandbox, arguments):
    spawn(sandbox, f"{upload_program(sandbox, 'churn.py')} {arguments}")
    sh(sandbox, "until [ -p /tmp/churn.in ]; do sleep 0.2; done")


def tell_churn(sandbox, command):
    return sh(sandbox, f"echo {command} >/tmp/churn.in; cat /tmp/churn.out")


def verified_changes(sandbox):
    """Have the guest check its own memory and disk, and return how many changes it has made."""
    verdict = tell_churn(sandbox, "verify")
    assert verdict.startswith("ok "), verdict
    return int(verdict.split()[1])


def cycle(sandbox):
    assert sandbox.pause()
    sandbox.connect()


@pytest.mark.firecracker
def test_unsynced_files_survive_every_cycle(sandbox):
    hashes = []
    for number in range(count(5, 50)):
        content = os.urandom(100_000)
        sandbox.files.write(f"f{number:03}", content)
        hashes.append(hashlib.sha256(content).hexdigest())
        cycle(sandbox)
        assert sh(sandbox, "sha256sum f*").split()[::2] == hashes


def test_back_to_back_cycles_on_several_sandboxes(server):
    def exercise(sandbox):
        for number in range(count(5, 100)):
            cycle(sandbox)
            assert sh(sandbox, f"echo {number}") == str(number)
        return sandbox.kill()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(exercise, [server.create() for _ in range(3)])) == [True] * 3


def test_metadata_is_the_same_before_during_and_after_a_pause_and_a_restart(server):
    metadata = {"team": "rl", "odd key": "a&b=c"}
    sandbox = server.create(metadata=metadata)
    sh(sandbox, "head -c 32M /dev/urandom >/dev/shm/ballast")  # so that the pause takes a while

    def check():
        found = Sandbox.list(SandboxQuery(metadata=metadata), **server.options).next_items()
        assert [(s.sandbox_id, s.metadata) for s in found] == [(sandbox.sandbox_id, metadata)]
        assert sandbox.get_info().metadata == metadata

    check()
    with ThreadPoolExecutor() as pool:
        pausing = pool.submit(sandbox.pause)
        while not pausing.done():
            check()
        assert pausing.result()
    check()
    server.crash()
    check()


def test_clock_is_right_after_a_long_pause(sandbox):
    sandbox.pause()
    time.sleep(count(5, 120))
    sandbox.connect()
    before = time.time()
    guest = float(sh(sandbox, "echo $EPOCHREALTIME"))
    assert before - 1 < guest < time.time() + 1


@pytest.mark.firecracker
def test_copies_have_their_own_randomness(server):
    def first_read(sandbox):
        return sh(sandbox, "head -c 16 /dev/urandom | od -An -tx1")

    copies = count(4, 16)
    created = [server.create() for _ in range(copies)]
    reads = [first_read(sandbox) for sandbox in created]
    reads += [first_read(sandbox) for sandbox in [*fork(created[0], copies), created[0]]]
    assert len(set(reads)) == 2 * copies + 1


def test_pauses_under_direct_disk_writes(sandbox):
    start_churn(sandbox, "8 busy")
    start_ballast(sandbox, "busy")
    changes = verified_changes(sandbox)
    for _ in range(count(10, 100)):
        cycle(sandbox)
        time.sleep(0.2)
    assert verified_changes(sandbox) > changes
    check_ballast(sandbox)


@pytest.mark.firecracker
def test_chain_of_snapshots_under_load(server, sandbox):
    start_churn(sandbox, "8 busy")
    start_ballast(sandbox)
    snapshots = []
    for _ in range(count(6, 30)):
        tell_churn(sandbox, "change 100")
        check_ballast(sandbox, 1)
        snapshots.append(sandbox.create_snapshot().snapshot_id)
    sandbox.kill()
    for index in (len(snapshots) // 2, len(snapshots) - 1):
        restored = server.create(snapshots[index])
        assert verified_changes(restored) >= 100 * (index + 1)
        check_ballast(restored)
        restored.kill()


@pytest.mark.slow
def test_a_stack_deep_enough_to_be_compacted(server, sandbox):
    start_churn(sandbox, "4 busy")
    before = server.layers()
    for _ in range(40):
        sandbox.create_snapshot(name="rolling")
    sandbox.pause()
    # Unmerged, there would be a memory layer for each capture, and a disk layer for most.
    eventually(lambda: len(server.layers().keys() - before.keys()) <= 60, "layers have been merged")
    assert verified_changes(sandbox.connect()) > 0
    assert verified_changes(server.create("rolling")) > 0


def test_no_guest_sees_another_template_or_an_earlier_sandbox(server):
    # Marks lie in memory, in a file, and in a raw block that the filesystem has not used.
    block = "/dev/vdb bs=4096 count=1 status=none"

    def write(sandbox, label):
        script = (
            f"echo {label} | tee -a /dev/shm/marks >>/marks; dd of={block} seek=3000000 conv=sync oflag=direct </marks"
        )
        sh(sandbox, script, user="root")

    def marks(sandbox):
        script = f"cat /dev/shm/marks /marks; dd if={block} skip=3000000 iflag=direct | tr -d '\\0'"
        return sh(sandbox, script, user="root").split()

    templates = {}
    for label in ("red", "blue"):
        source = server.create()
        write(source, label)
        templates[label] = source.create_snapshot().snapshot_id
        source.kill()
    for number in range(count(8, 500)):
        label = ("red", "blue")[number % 2]
        sandbox = server.create(templates[label])
        assert marks(sandbox) == [label] * 3
        write(sandbox, f"sandbox{number}")
        sandbox.kill()


def test_a_snapshot_outlives_its_template(server, sandbox):
    sh(sandbox, "echo first >/dev/shm/a; echo second >b; sync")
    template = sandbox.create_snapshot().snapshot_id
    sandbox.kill()
    middle = server.create(template)
    sh(middle, "echo third >c")
    snapshot = middle.create_snapshot().snapshot_id
    middle.kill()
    assert Sandbox.delete_snapshot(template, **server.options)
    server.cli("gc")
    restored = server.create(snapshot)
    sh(restored, "sync; echo 3 >/proc/sys/vm/drop_caches", user="root")
    assert sh(restored, "cat /dev/shm/a b c").split() == ["first", "second", "third"]


@pytest.mark.firecracker
def test_fork_with_open_streams(sandbox):
    size = 24 * MIB  # more than the buffers between the guest and us can take
    sh(sandbox, f"truncate -s {size} /dev/shm/big")
    # Not through the SDK, which gives up on a stream that has not been read for a minute.
    download = urllib.request.urlopen(sandbox.download_url("/dev/shm/big"), timeout=PATIENCE)
    downloaded = len(download.read(1000))
    spawn(sandbox, f"{upload_program(sandbox, 'draw.py')} >/dev/shm/draws")
    flood = sandbox.commands.run(
        "for ((i = 0; ; i++)); do printf '%32767s\\n' $i; echo $i >>/dev/shm/flooded; done", background=True, timeout=0
    )
    received = []

    def listen():
        with contextlib.suppress(Exception):  # it ends when the command is killed
            for stdout, _, _ in flood:
                received.append(stdout)

    listener = threading.Thread(target=listen)
    listener.start()
    eventually(lambda: received, "the flood arrives")

    def lines(sandbox, name):
        return sh(sandbox, f"cat /dev/shm/{name}").split("\n")

    eventually(lambda: len(lines(sandbox, "draws")) > 1, "the loop draws")
    children = fork(sandbox, 2)

    so_far = len(received)
    eventually(lambda: len(received) > so_far + 100, "the source's flood goes on")
    assert downloaded + len(download.read()) == size
    flood.kill()
    listener.join()
    numbers = "".join(received).split("\n")[:-1]
    assert [int(n) for n in numbers] == list(range(len(numbers)))

    for child in children:
        # The flood has lost its listener. If it still waited for that one, it would stop within a few buffers.
        target = len(lines(child, "flooded")) + 300
        eventually(lambda: len(lines(child, "flooded")) > target, "a child's flood goes on")  # noqa: B023
        child.commands.kill(flood.pid)
    first, second = ([line.split() for line in lines(child, "draws")] for child in children)
    split = next(i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    after = [{draw for _, draw in draws[split + 1 :]} for draws in (first, second)]
    assert min(map(len, after)) > 0
    assert not after[0] & after[1]


@pytest.mark.firecracker
def test_api_killed_in_the_middle_of_a_capture(server, sandbox):
    start_churn(sandbox, "48")
    start_ballast(sandbox)
    check_ballast(sandbox, 2)
    before, captures, pid = server.layers(), server.status()["store"]["captures"], server.pid_of("admin")
    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(server.request, "POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots")
        # A new layer that has begun to grow is the capture's memory on its way in.
        while not any(size > MIB for name, size in server.layers().items() if name not in before):
            assert not doomed.done()
        os.kill(pid, signal.SIGKILL)
        assert doomed.exception()
    server.await_successor(pid)
    assert server.status()["store"]["captures"] == captures, "the kill came too late to lose the capture"

    tell_churn(sandbox, "change 200")
    check_ballast(sandbox, 4)
    restored = server.create(sandbox.create_snapshot().snapshot_id)
    assert verified_changes(restored) == verified_changes(sandbox) == 200
    check_ballast(restored)


@pytest.mark.firecracker
def test_an_idle_guest_adds_little_to_a_large_snapshot(server, sandbox):
    sh(sandbox, "yes agentenv | head -c 64M >/dev/shm/ballast")
    sizes = []
    for _ in range(2):
        before = server.layers()
        sandbox.create_snapshot()
        sizes.append(server.stored_since(before))
    print(f"stored {sizes[0] / MIB:.1f} MiB, then {sizes[1] / MIB:.1f} MiB")
    assert sizes[0] > 64 * MIB
    assert sizes[1] < 8 * MIB


@pytest.mark.firecracker
def test_a_small_change_is_stored_small_and_resumes_warm(server, sandbox):
    assert sandbox.get_info().memory_mb == 512
    cycle(sandbox)
    stored, reads = [], []
    for number in range(3):
        before = server.layers()
        sh(sandbox, f"head -c 1M /dev/urandom >change{number}")
        sandbox.pause()
        stored.append(server.stored_since(before))
        so_far = server.fuse_reads()
        assert sh(sandbox.connect(), "echo back") == "back"
        reads.append(server.fuse_reads() - so_far)
    print(f"stored {[round(size / MIB, 1) for size in stored]} MiB; FUSE reads {reads}")
    assert all(MIB < size < 16 * MIB for size in stored)
    # The median, since a host may reclaim its page cache at any moment.
    assert statistics.median(reads) < 30


def cached_bytes(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        pages = ctypes.create_string_buffer(len(mapping) // mmap.PAGESIZE)
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), pages) == 0
        return sum(page & 1 for page in pages.raw) * mmap.PAGESIZE


@pytest.mark.firecracker
def test_a_first_pause_is_warmed_before_its_resume(server, sandbox):
    before = set(server.cached_memories())
    sandbox.pause()
    (memory,) = set(server.cached_memories()) - before
    # Firecracker maps the memory of the template instead, and writes the few changed pages over it.
    if server.status()["vmm"]["vmm"] == "qemu":
        assert cached_bytes(memory) > 16 * MIB
    reads = server.fuse_reads()
    assert sh(sandbox.connect(), "echo back") == "back"
    if server.status()["vmm"]["vmm"] == "firecracker":
        assert server.fuse_reads() - reads < 30
    assert set(server.cached_memories()) - before == {memory}


@pytest.mark.slow
def test_a_fork_of_64_stores_one_capture(server, sandbox):
    sh(sandbox, "head -c 8M /dev/urandom >/dev/shm/shared; echo parent >/dev/shm/name")
    before, captures = server.layers(), server.status()["store"]["captures"]
    # The SDKs ask for 20 at most.
    children = [
        Sandbox.connect(name, **server.options) for name in server.cli("fork", sandbox.sandbox_id, "-n", "64").split()
    ]
    assert server.status()["store"]["captures"] == captures + 1
    assert 8 * MIB < server.stored_since(before) < 32 * MIB
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda child: sh(child, "read -r n </dev/shm/name; echo $n $E2B_SANDBOX_ID"), children))
    assert answers == [f"parent {child.sandbox_id}" for child in children]
    assert len(set(answers)) == 64
