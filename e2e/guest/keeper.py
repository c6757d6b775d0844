"""Runs in a guest: keeps the same bytes in memory, in a file written with O_DIRECT, and in one that is never synced.

It takes one command at a time from the pipe /dev/shm/keeper: a file for the answer, then optionally a seed to change
the bytes by. The answer is the MD5 of each of the three. Unlike churn.py it has no opinion of what they should be.
"""

import mmap
import os
from _md5 import md5  # type: ignore[import-not-found]

BLOCK, BLOCKS = 4096, 256


def changes(seed: int) -> list[tuple[int, bytes]]:
    """Making the same changes twice is the same as once. Some blocks become zeros."""
    offsets = [(seed * 7919 + n * 104729) % BLOCKS * BLOCK for n in range(1 + seed % 12)]
    return [(at, ((seed + n) % 3 * (seed + at)).to_bytes(16, "little") * (BLOCK // 16)) for n, at in enumerate(offsets)]


def main() -> None:
    memory, buffer = (mmap.mmap(-1, BLOCKS * BLOCK, flags=mmap.MAP_PRIVATE) for _ in range(2))
    direct = os.open("/home/user/direct", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    buffered = os.open("/home/user/buffered", os.O_RDWR | os.O_CREAT)
    for file in (direct, buffered):
        os.ftruncate(file, len(memory))
    os.preadv(direct, [memory], 0)
    os.mkfifo("/dev/shm/keeper")
    with open(os.open("/dev/shm/keeper", os.O_RDWR)) as commands:
        for line in commands:
            answer, *seed = line.split()
            for at, data in changes(int(seed[0])) if seed else []:
                memory[at : at + BLOCK] = data
                os.pwrite(direct, memoryview(memory)[at : at + BLOCK], at)
                os.pwrite(buffered, data, at)
            os.preadv(direct, [buffer], 0)
            sums = (md5(data).hexdigest() for data in (memory, buffer, os.pread(buffered, len(memory), 0)))
            with open(answer, "a") as out:
                out.write(" ".join(sums) + "\n")


if __name__ == "__main__":
    main()
