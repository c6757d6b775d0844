"""Watch a sandbox pause, resume and fork, through the stock E2B SDK. `make demo` runs this."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from e2b import Sandbox

# The count exists only in this process's memory. Each line written to the pipe adds to it.
COUNTER = """
mkfifo /tmp/add /tmp/total
count=0
while read -r n </tmp/add; do count=$((count + n)); echo $count >/tmp/total; done
"""


@contextmanager
def step(title: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"{(time.perf_counter() - began) * 1000:7.0f} ms  {title}", flush=True)


def say(text: str) -> None:
    print(f"{'':12}{text}", flush=True)


def add(sandbox: Sandbox, n: int) -> int:
    """Add n to the counter in a sandbox and return its count."""
    script = f"until [ -p /tmp/total ]; do sleep 0.05; done; echo {n} >/tmp/add; cat /tmp/total"
    return int(sandbox.commands.run(script).stdout)


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise SystemExit(f"The demo failed: expected {wanted!r} and found {found!r}")


def describe_vmm() -> str:
    vmm = json.loads(subprocess.check_output(["agentenv", "status"]))["vmm"]
    if vmm["emulated"]:
        return f"QEMU {vmm['version']} in software emulation; these times say nothing of Firecracker on KVM"
    return f"Firecracker {vmm['version']} with KVM, on {vmm['cpu']}"


def main() -> None:
    print(f"VMM: {describe_vmm()}\n")
    with step("create a sandbox"):
        parent = Sandbox.create()
    with step("start a process that counts in memory"):
        parent.commands.run(COUNTER, background=True, timeout=0).disconnect()
    with step("write a file"):
        parent.files.write("story.txt", "one parent")
    for _ in range(3):
        count = add(parent, 1)
    say(f"count {count}")

    with step("pause"):
        parent.pause()
    with step("resume"):
        parent.connect()
    expect(add(parent, 1), count := count + 1)
    say(f"count {count}: the process went on where it was")

    with step("fork three ways"):
        children = parent.fork(count=3)
    for number, child in enumerate(children, start=1):
        if isinstance(child, Exception):
            raise child
        inherited, own = add(child, 0), add(child, 100 * number)
        child.commands.run(f"printf ', then child {number}' >>story.txt")
        story = child.files.read("story.txt")
        expect((inherited, own, story), (count, count + 100 * number, f"one parent, then child {number}"))
        say(f"child {number} {child.sandbox_id}: count {inherited} -> {own}, story.txt {story!r}")

    own, story = add(parent, 0), parent.files.read("story.txt")
    expect((own, story), (count, "one parent"))
    say(f"parent  {parent.sandbox_id}: count {own}, story.txt {story!r}")

    with step("kill all four"):
        for sandbox in Sandbox.list().next_items():
            Sandbox.kill(sandbox.sandbox_id)


if __name__ == "__main__":
    main()
