"""Runs in a guest: keeps freeing memory and files and filling others, and checks that all which it still has is whole.

usage: ballast.py [busy]

It takes one command at a time from the pipe /dev/shm/ballast.in: a file for the answer, and a number of steps.
With "busy" it also takes steps while it waits. The files are written and read with O_DIRECT, and outlast the program.
"""

import mmap
import os
import select
import sys

FOLDER = "/home/user/ballast"
BLOCK, PIECE = 4096, 6 << 20
# How many pieces it has after each step. Each drop is enough for the host to take back.
ROUND = (1, 2, 4, 1)


def content(number: int) -> bytes:
    """No two pieces have a block in common."""
    return (number * 0x9E3779B1 + 1).to_bytes(16, "little") * (PIECE // 16)


def new_memory() -> mmap.mmap:
    return mmap.mmap(-1, PIECE, flags=mmap.MAP_PRIVATE)


def read(number: int) -> mmap.mmap:
    memory, file = new_memory(), os.open(f"{FOLDER}/{number}", os.O_RDONLY | os.O_DIRECT)
    os.preadv(file, [memory], 0)
    os.close(file)
    return memory


class Ballast:
    def __init__(self) -> None:
        os.makedirs(FOLDER, exist_ok=True)
        self.pieces = {number: read(number) for number in sorted(map(int, os.listdir(FOLDER)))}
        self.steps = 0
        self.fault = ""

    def add(self) -> None:
        number = max(self.pieces, default=0) + 1
        memory = self.pieces[number] = new_memory()
        if memory[:] != bytes(PIECE):
            self.fault = "new memory is not zeros"
        memory[:] = content(number)
        file = os.open(f"{FOLDER}.new", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.pwrite(file, memory, 0)
        os.close(file)
        os.rename(f"{FOLDER}.new", f"{FOLDER}/{number}")

    def step(self) -> None:
        self.steps += 1
        wanted = ROUND[self.steps % len(ROUND)]
        self.add()
        while len(self.pieces) < wanted:
            self.add()
        # The oldest stays, so that one piece has to outlast everything. Freed ones lie between live ones.
        for number in sorted(self.pieces)[1:][: len(self.pieces) - wanted]:
            self.pieces.pop(number).close()
            os.unlink(f"{FOLDER}/{number}")

    def verify(self) -> str:
        for number, memory in self.pieces.items():
            wanted = content(number)
            with read(number) as stored:
                for name, found in (("memory", memory), ("file", stored)):
                    if found[:] != wanted:
                        return f"bad {name} of piece {number}"
        return self.fault or f"ok {self.steps}"


def main() -> None:
    ballast = Ballast()
    os.mkfifo("/dev/shm/ballast.in")
    commands = os.open("/dev/shm/ballast.in", os.O_RDWR)
    while True:
        if not select.select([commands], [], [], 0.2 if "busy" in sys.argv else None)[0]:
            ballast.step()
            continue
        for line in os.read(commands, BLOCK).decode().splitlines():
            answer, steps = line.split()
            for _ in range(int(steps)):
                ballast.step()
            verdict = ballast.verify()
            with open(answer, "a") as out:
                out.write(verdict + "\n")


main()
