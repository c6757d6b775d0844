"""Damaged files and full disks."""

import contextlib
import json
import os
import shutil

import pytest
from e2b import CommandExitException, SandboxException, SandboxState
from harness import MIB, eventually, own_server, sh


def flip(path, offset, unnoticed=False):
    """Change one bit. With unnoticed the file keeps its time, as when a disk decays."""
    before = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
    if unnoticed:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def findings(server):
    done = server.run("fsck", "--json")
    found = json.loads(done.stdout)["findings"]
    assert done.returncode == (1 if found else 0)
    return found


@pytest.mark.parametrize("damage", ["changed", "decayed", "missing"])
def test_damage_to_a_paused_sandbox_is_named_and_never_run(server, damage):
    sandbox, bystander = server.create(), server.create()
    # Random, so that no other copy is found, and more than is warmed.
    mark = bytes.fromhex(sh(sandbox, "head -c 40M /dev/urandom >/dev/shm/f; od -An -tx1 -j 20M -N 16 /dev/shm/f"))
    before = server.layers()
    sandbox.pause()
    bystander.pause()
    eventually(lambda: server.status()["slots"]["busy"] == 0, "the VMs are gone")
    for path in server.cached_memories():  # or a good copy of the block could still be there
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    name = max(server.layers().keys() - before.keys(), key=server.layers().get)
    layer = server.data_dir / "snapshots/layers" / name
    if damage == "missing":
        layer.unlink()
    else:
        flip(layer, layer.read_bytes().index(mark), unnoticed=damage == "decayed")

    (finding,) = findings(server)
    assert f"layer {name} is damaged" in finding["damage"]
    assert (finding["affects"], finding["repairable"]) == ([f"sandbox {sandbox.sandbox_id} (paused)"], False)
    with pytest.raises(Exception) as failure:  # noqa: PT011 (what fails depends on when the block is read)
        sh(sandbox.connect(), "md5sum /dev/shm/f")
    if damage == "decayed" and "is damaged" not in str(failure.value):
        assert f"layer {name} is damaged" in eventually(
            lambda: server.listed()[sandbox.sandbox_id].get("reason"), "loss"
        )
    else:
        assert (failure.type, f"layer {name} is damaged" in str(failure.value)) == (SandboxException, True)
        assert sandbox.get_info().state == SandboxState.PAUSED
    assert sandbox.kill()
    assert (findings(server), sh(bystander.connect(), "echo fine")) == ([], "fine")


@pytest.mark.slow
def test_fsck_repairs_only_what_can_be_made_again():
    with own_server() as server:
        sandbox = server.create(metadata={"mark": "find me"})
        sandbox.pause()
        server.stop()
        records = server.data_dir / "records.db"
        records.write_bytes(records.read_bytes().replace(b"find me", b"find mf"))
        assert "run agentenv fsck" in server.run("serve", "--listen", "127.0.0.1:0").stderr
        assert server.run("fsck", "--repair").returncode == 1
        assert [f["affects"] for f in findings(server)] == [[f"sandbox {sandbox.sandbox_id}"]]
        server.cli("fsck", "--discard-records")

        # The second largest is the memory of the template, above that of the blank.
        name = sorted(server.layers(), key=server.layers().get)[-2]
        flip(server.data_dir / "snapshots/layers" / name, 5000)
        server.start()
        assert [(f["affects"], f["repairable"]) for f in findings(server)] == [(["template base:default"], True)]
        server.cli("fsck", "--repair")
        assert sh(server.create(), "echo mended") == "mended"


def fill(server, leave):
    filler = server.data_dir / "filler"
    with filler.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler).free - leave)
    return filler


SMALL_DISK = {"settings": "limits.min_free_disk_mib = 1\ncache.min_free = 0", "disk_mib": 1536}


@pytest.mark.parametrize("leave", [0, 24 * MIB])
def test_a_pause_onto_a_full_disk_leaves_the_sandbox_running(leave):
    with own_server(**SMALL_DISK) as server:
        sandbox, other = server.create(), server.create()
        digest = sh(sandbox, "head -c 16M /dev/urandom | tee /dev/shm/data | sha256sum")
        filler = fill(server, leave)
        before = server.layers().keys()

        reply = server.request("POST", f"/sandboxes/{sandbox.sandbox_id}/pause")
        assert (reply.status, "no space left" in reply.body["message"]) == (507, True)
        assert sh(sandbox, "echo alive") == "alive"
        assert sum(size for name, size in server.layers().items() if name not in before) < MIB
        assert other.kill()

        filler.unlink()
        sandbox.pause()
        assert sh(sandbox.connect(), "sha256sum </dev/shm/data") == digest


@pytest.mark.slow
def test_a_guest_that_fills_the_disk_cannot_stop_anothers_pause():
    with own_server(**SMALL_DISK) as server:
        flooder, other = server.create(), server.create()
        eventually(lambda: server.status()["store"]["reserveBytes"] > 512 * MIB, "the reserve is known")
        with pytest.raises(CommandExitException, match=r"Input/output error|Read-only"):
            sh(
                flooder,
                "yes | head -c 4M >/dev/shm/y; while dd </dev/shm/y of=f$((n++)) bs=4M oflag=direct; do :; done; false",
            )
        assert "kept for pausing" in server.cli("logs", flooder.sandbox_id)
        digest = sh(other, "echo kept >file; sync; head -c 200M /dev/urandom | tee /dev/shm/data | md5sum")
        other.pause()
        flooder.kill()
        eventually(lambda: server.run("resume", other.sandbox_id).returncode == 0, "there is room again")
        assert sh(other, "md5sum </dev/shm/data; cat file") == f"{digest}\nkept"
