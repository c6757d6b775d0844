"""Runs in a guest. usage: physical.py fill|count WORD

"fill" makes 64 MiB of pages that have only the word, and prints them. "count" needs root, and prints how many such
pages there are in all of RAM, free ones included.
"""

import os
import struct
import sys

PAGE, STEP = 4096, 1 << 20
LOAD, NOT_RAM = 1, (1 << 64) - 1
word = sys.argv[2].encode().ljust(32, b".")

if sys.argv[1] == "fill":
    sys.stdout.buffer.write(word * ((64 << 20) // len(word)))
    sys.exit()

kcore, found = os.open("/proc/kcore", os.O_RDONLY), 0
table, entry_size, entries = struct.unpack_from("<Q14xHH", os.pread(kcore, 64, 0), 32)
for entry in range(entries):
    kind, offset, address, size = struct.unpack_from("<I4xQ8xQQ", os.pread(kcore, 56, table + entry * entry_size))
    for at in range(0, size if kind == LOAD and address != NOT_RAM else 0, STEP):
        data = os.pread(kcore, min(STEP, size - at), offset + at)
        # Twice in a row, since this program has it once itself.
        for page in range(0, len(data), PAGE):
            first = data.find(word, page, page + 2 * len(word))
            found += first >= 0 and data.startswith(word, first + len(word))
print(found)
