"""A custom CPU template, which only Firecracker takes."""

import json
import os
from pathlib import Path

import pytest
from harness import own_server, sh

MOVBE = 22  # its bit in ECX of CPUID's leaf 1


@pytest.mark.firecracker
def test_a_cpu_template_hides_a_feature_before_and_after_a_pause(server, tmp_path):
    if server.status()["vmm"]["vmm"] != "firecracker":
        pytest.skip("QEMU takes no CPU template")
    assert " movbe " in Path("/proc/cpuinfo").read_text()
    modifier = {"register": "ecx", "bitmap": "0b" + "x" * (31 - MOVBE) + "0" + "x" * MOVBE}
    leaf = {"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": [modifier]}
    (tmp_path / "cpu.json").write_text(json.dumps({"cpuid_modifiers": [leaf]}))
    binary = os.environ.get("FIRECRACKER_BIN", "")
    with own_server(f'firecracker = {{ binary = "{binary}", cpu_template = "{tmp_path}/cpu.json" }}') as own:
        sandbox = own.create(metadata={"agentenv.cpus": "1", "agentenv.memory_mib": "256"})
        sandbox.pause()
        flags = sh(sandbox.connect(), "grep ^flags /proc/cpuinfo").split()
        assert "sse2" in flags
        assert "movbe" not in flags
