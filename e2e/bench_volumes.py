"""Times work on a volume beside the same on the guest's own disk. Run it through scripts/with-server."""

import json
import os
import statistics
import time

from e2b import Volume
from harness import MIB, PATIENCE, Server, fork, sh

ROUNDS = 3
LARGE_MIB = 128
SMALL_FILES = 300
PLACES = {"disk": "/home/user/bench", "volume": "/mnt/bench"}

# This runs in the guest, in the folder to measure, and prints the seconds of each step.
WORK = f"""
import json, os, subprocess, time

def write_large():
    with open("large", "wb", buffering=0) as f:
        for _ in range({LARGE_MIB}):
            f.write(chunk)
        os.fsync(f.fileno())

def read_large():
    with open("large", "rb", buffering=0) as f:
        os.posix_fadvise(f.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while f.readinto(chunk):
            pass

def write_small():
    for n in range({SMALL_FILES}):
        with open(f"small-{{n}}", "wb") as f:
            f.write(chunk[:4096])
    os.sync()

def read_small():
    for n in range({SMALL_FILES}):
        with open(f"small-{{n}}", "rb") as f:
            f.read()

def run(command):
    return lambda: subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)

chunk = bytearray(os.urandom(1 << 20))
seconds = {{}}
for title, step in (
    ("write {LARGE_MIB} MiB and fsync", write_large),
    ("read them, not cached", read_large),
    ("write {SMALL_FILES} files of 4 KiB and sync", write_small),
    ("read them, cached", read_small),
    ("git clone and sync", run("git clone -q file:///tmp/origin clone && sync")),
    ("git status", run("git -C clone status")),
):
    began = time.monotonic()
    step()
    seconds[title] = time.monotonic() - began
run("rm -rf ./*; sync")()
print(json.dumps(seconds))
"""

ORIGIN = """set -e; git init -q /tmp/origin; cd /tmp/origin
for name in asyncio email encodings xml; do cp -r /usr/lib/python3*/$name .; done
echo __pycache__ >.gitignore; git add .; git -c user.name=a -c user.email=a@example.com commit -qm first; git gc -q
git ls-files | wc -l"""


def main(server: Server, volume: Volume) -> None:
    sandbox = server.create(volume_mounts={PLACES["volume"]: volume.name})
    sandbox.files.write("/tmp/work.py", WORK)
    files = sh(sandbox, f"mkdir {PLACES['disk']}; {ORIGIN}")
    vmm = server.status()["vmm"]
    print(f"{vmm['vmm']} {vmm['version']} on {os.cpu_count()} cores of {vmm['cpu']}")
    print(f"median of {ROUNDS}; the repository has {files} files")

    rounds: dict[str, list[dict[str, float]]] = {place: [] for place in PLACES}
    for _ in range(ROUNDS):
        for place, folder in PLACES.items():
            rounds[place].append(json.loads(sh(sandbox, f"cd {folder}; python3 -IS /tmp/work.py")))
    for title in rounds["disk"][0]:
        disk, shared = (statistics.median(seconds[title] for seconds in rounds[place]) for place in PLACES)
        print(f"{title}: disk {disk:.2f} s, volume {shared:.2f} s, {shared / disk:.1f} times as long")

    for place, folder in PLACES.items():
        waits = []
        for _ in range(ROUNDS):
            (child,) = fork(sandbox, 1)
            began = time.monotonic()
            child.files.write(f"{folder}/first", "x")
            waits.append(time.monotonic() - began)
            child.kill()
        print(f"first write to the {place} after a fork: {statistics.median(waits):.2f} s")

    content = os.urandom(LARGE_MIB * MIB)
    for title, call in (
        ("write", lambda: volume.write_file("/large", content, force=True, request_timeout=PATIENCE)),
        ("read", lambda: volume.read_file("/large", format="bytes", request_timeout=PATIENCE)),
    ):
        waits = []
        for _ in range(ROUNDS):
            began = time.monotonic()
            call()
            waits.append(time.monotonic() - began)
        print(f"{title} through the content API: {LARGE_MIB / statistics.median(waits):.0f} MiB/s")


if __name__ == "__main__":
    main(Server(dict(os.environ)), Volume.create("bench"))
