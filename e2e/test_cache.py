"""The cache's limit, and how little of an image is fetched."""

import contextlib
import hashlib
import os
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import MIB, eventually, own_server, sh
from images import Image, as_estargz, large_system, layer, packed
from registries import Registry

pytestmark = [pytest.mark.images, pytest.mark.timeout(3600)]

LIMIT = 64 * MIB
LIMITED = f"cache.max_size = {LIMIT}"


def sizes(folder):
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (parent, *(os.path.join(parent, name) for name in names)):
            with contextlib.suppress(FileNotFoundError):
                info = os.stat(path)
                found[path] = info.st_blocks * 512
    return found


def on_disk(folder):
    """Only what is there at both of two looks, and so was there all at once."""
    first, second = sizes(folder), sizes(folder)
    return sum(size for path, size in first.items() if path in second)


@contextlib.contextmanager
def never_over_the_limit(server):
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.02):
            samples.append(on_disk(server.data_dir / "images/cache"))

    with server.settings(LIMITED):
        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield
        finally:
            done.set()
            sampler.join()
    print(f"the largest of {len(samples)} samples: {max(samples) / MIB:.1f} of {LIMIT // MIB} MiB")
    assert max(samples) <= LIMIT


def noisy(registry, seed, size):
    """Push an image of eight files of noise, and return its reference and a check of a sandbox's files."""
    files = {f"data/{n}": random.Random(f"{seed} {n}").randbytes(size // 8) for n in range(8)}
    reference = Image(layer(*((name, data, {}) for name, data in files.items()))).push(registry.address, f"i{seed}")
    expected = [hashlib.md5(data).hexdigest() for data in files.values()]

    def verify(sandbox):
        assert sh(sandbox, "md5sum /data/*").split()[::2] == expected

    return reference, verify


def test_ten_times_the_limit_passes_while_one_sandbox_is_paused(server, registry):
    def use(seed, size):
        reference, verify = noisy(registry, seed, size)
        sandbox = server.create(reference)
        verify(sandbox)
        sandbox.kill()

    with never_over_the_limit(server):
        reference, verify = noisy(registry, "paused", 16 * MIB)
        paused = server.create(reference)
        sh(paused, "echo own >~/file")
        paused.pause()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(use, range(16), [2 * LIMIT] + [36 * MIB] * 15))
        sent = registry.sent()
        verify(paused.connect())
        assert sh(paused, "cat ~/file") == "own"
        assert registry.sent() - sent > 15 * MIB


def test_many_small_images_grow_the_data_folder_by_no_more_than_the_limit(server, registry):
    def use(seed):
        reference, verify = noisy(registry, seed, MIB // 2)
        sandbox = server.create(reference)
        verify(sandbox)
        sandbox.kill()

    before = on_disk(server.data_dir)
    with never_over_the_limit(server):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(use, range(200)))
        eventually(lambda: server.status()["slots"]["busy"] == 0, "the VMs are gone")
        eventually(lambda: on_disk(server.data_dir) - before <= LIMIT, "the idle templates are collected", 10)
        print(f"the data folder grew by {(on_disk(server.data_dir) - before) / MIB:.1f} MiB; {server.cache()}")


def test_a_start_fetches_a_small_part_of_a_large_image(server, registry, tmp_path):
    def share_fetched(reference, blob):
        sent = registry.sent()
        sandbox = server.create(reference)
        assert sh(sandbox, "python3 -c 'print(1)'") == "1"
        sandbox.kill()
        eventually(lambda: server.status()["slots"]["busy"] == 0, "the VM is gone")
        return (registry.sent() - sent) / len(blob)

    tar = large_system(1024 * MIB)
    plain = packed(tar, level=6)
    reference = Image(plain).push(registry.address, "large")
    with never_over_the_limit(server):
        server.cli("pull", reference)
    peak = Path(f"/proc/{server.pid_of('images')}/status").read_text().split("VmHWM:")[1].split()[0]
    server.cli("cache", "clear")
    index = server.cache()["indexBytes"] / len(plain.blob)
    assert server.cache()["bytes"] == server.cache()["indexBytes"]
    indexed = share_fetched(reference, plain.blob)

    server.cli("cache", "clear", "--indexes")
    lazy = as_estargz(tar, tmp_path)
    first = share_fetched(Image(lazy).push(registry.address, "lazy"), lazy.blob)
    print(f"{len(tar) // MIB} MiB, packed {len(plain.blob) // MIB}; the service peaked at {int(peak) >> 10} MiB")
    print(f"the index is {index:.2%}; a start fetches {indexed:.2%}, and the first of eStargz {first:.2%}")
    assert (index < 0.02, indexed < 0.1, first < 0.1) == (True, True, True)


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_something_else_fills_the_disk(registry):
    reference, verify = noisy(registry, "used", 16 * MIB)
    other, _ = noisy(registry, "other", MIB)
    settings = 'cache.min_free = "64MiB"\nlimits.min_free_disk_mib = 32\nregistries.plain_http = ["127.0.0.1"]'
    # The disk has room for the reserve, which alone is over 512 MiB once a guest runs.
    with own_server(settings, disk_mib=2048) as server:
        inside = ["nsenter", f"--target={server.process.pid}", "--net"]
        subprocess.run([*inside, "ip", "link", "set", "lo", "up"], check=True)
        with Registry(registry.folder, inside, registry.address):
            sandbox = server.create(reference)
            filler = server.data_dir / "filler"
            with filler.open("wb") as file:
                for _ in range(2):
                    os.posix_fallocate(file.fileno(), filler.stat().st_size, shutil.disk_usage(filler).free - 4 * MIB)
                    eventually(lambda: not os.listdir(server.data_dir / "images/cache/spans"), "the cache gives way")
            verify(sandbox)

            services = [server.pid_of(role) for role in ("admin", "images", "store")]
            before = sum(map(cpu_seconds, services))
            time.sleep(6)
            assert sum(map(cpu_seconds, services)) - before < 0.5
            for template, status, words in ((other, 507, "cache.min_free"), (reference, 429, "min_free_disk_mib")):
                refusal = server.request("POST", "/sandboxes", {"templateID": template})
                assert (refusal.status, words in refusal.body["message"]) == (status, True)
            filler.unlink()
            server.create(other)
