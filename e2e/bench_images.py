"""Times the first use of a large image beside crane export | tar x, and reads of it. make bench-images runs this."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import MIB, Server, eventually, sh
from images import Image, as_estargz, large_system, packed
from registries import Registry

ROUNDS = 3
READ_MIB = 512


def median_seconds(prepare: Callable[[], object], work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        prepare()
        os.sync()
        began = time.monotonic()
        work()
        times.append(time.monotonic() - began)
    return statistics.median(times)


def main(server: Server, registry: Registry, work: Path) -> None:
    tar = large_system(1024 * MIB)
    layer = packed(tar, level=6)
    plain = Image(layer).push(registry.address, "plain")
    lazy = Image(as_estargz(tar, work)).push(registry.address, "lazy")
    vmm = server.status()["vmm"]
    print(f"{len(tar) // MIB} MiB in one gzip layer of {len(layer.blob) // MIB} MiB; median of {ROUNDS}")
    print(f"{vmm['vmm']} {vmm['version']} on {os.cpu_count()} cores of {vmm['cpu']}")

    def empty() -> None:
        shutil.rmtree(work / "root", ignore_errors=True)
        (work / "root").mkdir()

    def export() -> None:
        script = 'crane export "$0" - | tar -x -C "$1"'
        subprocess.run(["bash", "-o", "pipefail", "-c", script, plain, work / "root"], check=True)

    def clear(*flags: str) -> None:
        server.kill_all()
        eventually(lambda: server.status()["slots"]["busy"] == 0, "the VMs are gone")
        server.cli("cache", "clear", *flags)

    print(f"crane export | tar x: {median_seconds(empty, export):.1f} s")
    for title, reference, flags in (
        ("first create of eStargz", lazy, ["--indexes"]),
        ("first create", plain, ["--indexes"]),
        ("create with only the index cached", plain, []),
    ):
        seconds = median_seconds(lambda: clear(*flags), lambda: sh(server.create(reference), "true"))  # noqa: B023
        print(f"{title}, to a command's answer: {seconds:.1f} s")

    # From the host, through the same file as the VMM, so that the guest's emulation is left out.
    def read_drive() -> None:
        drives = (server.data_dir.parent / "run/images").glob("*/root")
        with next(drives).open("rb", buffering=0) as drive:
            os.posix_fadvise(drive.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            for _ in range(READ_MIB):
                drive.read(MIB)

    for title, prepare in (("cold", lambda: server.cli("cache", "clear")), ("warm", lambda: "")):
        print(f"{title} sequential read of the drive: {READ_MIB / median_seconds(prepare, read_drive):.0f} MiB/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, Registry(Path(folder)) as started:
        main(Server(dict(os.environ)), started, Path(folder))
