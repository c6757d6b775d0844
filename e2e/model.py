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


def keeper_template(sandbox: Sandbox, name: str, ballast: bool = False) -> str:
    """Make a snapshot in which the keeper runs, and kill the sandbox."""
    if ballast:
        start_ballast(sandbox)
    upload_program(sandbox, "keeper.py")
    ask(sandbox)
    snapshot = str(sandbox.create_snapshot(name=name, request_timeout=PATIENCE).snapshot_id)
    sandbox.kill()
    return snapshot


def exchange(sandbox: Sandbox, program: str, pipe: str, words: object) -> str:
    """Send a line to a program that has been uploaded, and return its answer. It is started if it does not run."""
    answer = f"/dev/shm/{uuid.uuid4().hex}"
    send = f"echo {answer} {words} >{pipe}; until [ -s {answer} ]; do read -rt 0.02 <>/dev/ptmx; done"
    while not (found := sh(sandbox, f"[ -p {pipe} ] || exit 0; {send}; echo $(<{answer}); : >{answer}")):
        spawn(sandbox, f"exec flock -n {pipe}.lock python3 -IS /tmp/{program}")
        sh(sandbox, f"until [ -p {pipe} ]; do sleep 0.1; done")
    return found


def ask(sandbox: Sandbox, seed: int | None = None) -> list[str]:
    """Return the sums of the guest's memory, direct file and buffered file, after the changes of a seed."""
    return exchange(sandbox, "keeper.py", "/dev/shm/keeper", seed or "").split()


def shift_ballast(sandbox: Sandbox, steps: int, mode: str = "") -> str:
    """Have ballast.py free and refill so many times, and return its verdict, which starts with ok if all is whole."""
    return exchange(sandbox, f"ballast.py {mode}", "/dev/shm/ballast.in", steps)


def start_ballast(sandbox: Sandbox, mode: str = "") -> None:
    upload_program(sandbox, "ballast.py")
    check_ballast(sandbox, 1, mode)


def check_ballast(sandbox: Sandbox, steps: int = 0, mode: str = "") -> None:
    verdict = shift_ballast(sandbox, steps, mode)
    assert verdict.startswith("ok "), verdict
