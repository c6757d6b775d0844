"""What a guest that runs keeper.py must hold, worked out on the host."""

import hashlib
import uuid

from e2b import Sandbox
from guest.keeper import BLOCK, BLOCKS, changes
from harness import PATIENCE, sh, spawn, upload_program

EMPTY = bytes(BLOCKS * BLOCK)


def changed(content: bytes, seed: int) -> bytes:
    result = bytearray(content)
    for at, data in changes(seed):
        result[at : at + BLOCK] = data
    return bytes(result)


def sums(content: bytes) -> list[str]:
    return [hashlib.md5(content).hexdigest()] * 3


def keeper_template(sandbox: Sandbox, name: str) -> str:
    """Make a snapshot in which the keeper runs, and kill the sandbox."""
    upload_program(sandbox, "keeper.py")
    ask(sandbox)
    snapshot = str(sandbox.create_snapshot(name=name, request_timeout=PATIENCE).snapshot_id)
    sandbox.kill()
    return snapshot


def ask(sandbox: Sandbox, seed: int | None = None) -> list[str]:
    """Return the sums of the guest's memory, direct file and buffered file, after the changes of a seed."""
    answer = f"/dev/shm/{uuid.uuid4().hex}"
    exchange = f"echo {answer} {seed or ''} >/dev/shm/keeper; until [ -s {answer} ]; do read -rt 0.02 <>/dev/ptmx; done"
    script = f"[ -p /dev/shm/keeper ] || exit 0; {exchange}; echo $(<{answer}); : >{answer}"
    while not (found := sh(sandbox, script)):  # it was started from its disk
        spawn(sandbox, "exec flock -n /dev/shm/lock python3 -IS /tmp/keeper.py")
        sh(sandbox, "until [ -p /dev/shm/keeper ]; do sleep 0.1; done")
    return found.split()
