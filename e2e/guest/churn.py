"""Runs in a guest: keeps changing memory and a file, and on request checks both against its own account of them.

usage: churn.py MIB [busy]

It takes one command at a time from the pipe /tmp/churn.in, and answers on /tmp/churn.out.
"change N" rewrites N blocks of each; "verify" checks every block. With "busy" it also changes
blocks while it waits. The file is read and written with O_DIRECT, so the guest's cache hides nothing.
"""

import mmap
import os
import select
import sys

BLOCK = 4096


class Region:
    """Blocks whose content follows from a version number. Version 0 is zeros."""

    def __init__(self, blocks: int) -> None:
        self.memory = mmap.mmap(-1, blocks * BLOCK, flags=mmap.MAP_PRIVATE)
        self.buffer = mmap.mmap(-1, BLOCK)  # aligned, as O_DIRECT needs
        self.disk = os.open(os.path.expanduser("~/churn.dat"), os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        self.changes = 0
        for block in range(blocks):
            self.memory[block * BLOCK : (block + 1) * BLOCK] = self.content(block, 1)
        self.versions = [1] * blocks
        os.pwrite(self.disk, self.memory, 0)

    @staticmethod
    def content(block: int, version: int) -> bytes:
        return (version * ((block << 32) + 0x9E3779B1)).to_bytes(16, "little") * (BLOCK // 16)

    def change(self) -> None:
        self.changes += 1
        block = self.changes * 7919 % len(self.versions)
        # Every third change zeroes a block that was not zero.
        version = self.versions[block] = 0 if self.changes % 3 == 0 else self.changes + 1
        self.memory[block * BLOCK : (block + 1) * BLOCK] = self.buffer[:] = self.content(block, version)
        os.pwrite(self.disk, self.buffer, block * BLOCK)

    def verify(self) -> str:
        stored = mmap.mmap(-1, len(self.memory))
        os.preadv(self.disk, [stored], 0)
        for block, version in enumerate(self.versions):
            wanted = self.content(block, version)
            for name, found in (("memory", self.memory), ("disk", stored)):
                if found[block * BLOCK : (block + 1) * BLOCK] != wanted:
                    return f"bad {name} block {block}"
        return f"ok {self.changes}"


def main() -> None:
    region = Region(int(sys.argv[1]) * (1 << 20) // BLOCK)
    os.mkfifo("/tmp/churn.out")
    os.mkfifo("/tmp/churn.in")
    commands = os.open("/tmp/churn.in", os.O_RDWR)
    while True:
        if not select.select([commands], [], [], 0.002 if "busy" in sys.argv else None)[0]:
            region.change()
            continue
        words = os.read(commands, 100).split()
        for _ in range(int(words[1]) if words[0] == b"change" else 0):
            region.change()
        with open("/tmp/churn.out", "w") as out:
            print(region.verify() if words[0] == b"verify" else "changed", file=out)


main()
