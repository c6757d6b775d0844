"""Sandboxes whose CPUs, memory and disk change."""

import pytest
from building import build, delete_templates
from e2b import Template
from harness import MIB, fork, sh

pytestmark = pytest.mark.slow


def size(sandbox):
    """The CPUs and the MiB of memory that a new command sees."""
    cpus, kib = sh(sandbox, "nproc; grep MemTotal /proc/meminfo | tr -dc 0-9").split()
    return int(cpus), int(kib) >> 10


@pytest.mark.firecracker
def test_a_resizable_template_grows_at_create_and_at_resume(server):
    recipe = Template().from_template("base")
    build(recipe, "elastic", cpu_count=1, max_cpu_count=3, memory_mb=256, max_memory_mb=1024, **server.options)
    try:
        sandbox = server.create("elastic")
        cpus, least = size(sandbox)
        assert (cpus, 180 < least < 256) == (1, True)
        assert size(server.create("elastic", cpu_count=2, memory_mb=384)) == (2, least + 128)

        sh(sandbox, "echo kept >/dev/shm/mark")
        sandbox.pause()
        sandbox.connect(on_resume={"cpu_count": 3, "memory_mb": 768})
        info = sandbox.get_info()
        assert (info.cpu_count, info.memory_mb, size(sandbox)) == (3, 768, (3, least + 512))
        assert sh(sandbox, "yes | dd bs=400M count=1 iflag=fullblock of=/dev/null && cat /dev/shm/mark") == "kept"
        assert size(fork(sandbox, 1)[0]) == (3, least + 512)

        sandbox.pause()
        assert server.cost(sandbox)["storedBytes"] < 64 * MIB
        with pytest.raises(Exception, match="cannot shrink"):
            sandbox.connect(on_resume={"memory_mb": 512})
        assert size(sandbox.connect(on_resume={"cpu_count": 1})) == (1, least + 512)
    finally:
        delete_templates(server)


@pytest.mark.firecracker
def test_a_resume_from_disk_takes_any_size(server, sandbox):
    def disk_gib():
        return round(int(sh(sandbox, "df -m --output=size / | tail -1")) / 1024)

    sh(sandbox, "echo unsynced >mark")
    cpus, disk = size(sandbox)[0], disk_gib()
    sandbox.pause()
    server.cli("resume", "--from-disk", "--cpus", "3", "--memory", "300", "--disk", "102400", sandbox.sandbox_id)
    assert (size(sandbox)[0], size(sandbox)[1] < 300, 95 < disk_gib() <= 100) == (3, True, True)
    assert sh(sandbox, "fallocate -l 50G large; yes | head -c 8M >after; sync; cat mark") == "unsynced"
    assert server.cost(sandbox)["storedBytes"] < 64 * MIB
    # Its last pause still has the old size.
    server.cli("rollback", sandbox.sandbox_id)
    assert (size(sandbox)[0], sandbox.get_info().cpu_count, disk_gib()) == (cpus, cpus, disk)
