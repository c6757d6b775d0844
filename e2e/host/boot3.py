"""The third boot: what the shutdown has kept, removing, purging, and installing without the package."""

from pathlib import Path

from appliance import (
    CONFIG,
    PAYLOAD,
    SETTINGS,
    Counter,
    apt,
    await_setup,
    host,
    installed,
    main_job,
    note_variables,
    recall,
    show,
)
from e2b import Sandbox, SandboxState
from harness import eventually

LEFTOVERS = """
systemctl list-units --all --no-legend --state active,failed 'agentenv*'
pgrep --list-full '^(agentenv|firecracker|qemu)' || true
grep agentenv /proc/mounts || true
nft list ruleset
ip -brief link | grep aenv || true
"""


def test_a_sandbox_survives_the_reboot():
    server, name = installed(), recall()["sandbox"]
    eventually(lambda: show("agentenv", "ActiveState") == "active", "the API starts unasked, for the sandbox's sake")
    assert Sandbox.get_info(name, **server.options).state == SandboxState.PAUSED
    assert Counter(Sandbox.connect(name, timeout=3600, **server.options)).read() == 2


def test_removing_keeps_the_data():
    server = installed()
    apt("remove agentenv")
    assert host(LEFTOVERS) == ""
    assert CONFIG.exists()
    apt(f"install {PAYLOAD}/dist/0.0.2.deb")
    assert Counter(Sandbox.connect(recall()["sandbox"], **server.options)).read() == 3


def test_make_install_takes_over_the_data():
    apt("remove agentenv")
    host(f"{PAYLOAD}/scripts/install-tree {PAYLOAD}/dist/local")
    await_setup()
    assert show("agentenv", "FragmentPath") == "/usr/local/lib/systemd/system/agentenv.service"
    assert CONFIG.read_text() == SETTINGS
    note_variables(host("agentenv env"))
    main_job(installed())
    host(f"{PAYLOAD}/scripts/install-tree --remove {PAYLOAD}/dist/local")
    assert host(LEFTOVERS + "find /usr/local -name '*agentenv*' ! -type d") == ""
    host("rm -r /usr/local/share/doc/agentenv")


def test_purging_leaves_nothing():
    apt(f"install {PAYLOAD}/dist/0.0.2.deb")
    host("systemctl enable --now agentenv.socket")
    installed().create()
    assert Path("/var/lib/agentenv/records.db").exists()
    apt("purge agentenv")
    # man keeps a copy of any page that it has shown, and clears those away by itself.
    files = r"find / /run -xdev \( -path /payload -o -path /var/cache/man \) -prune -o -name '*agentenv*' -print"
    assert host(f"{LEFTOVERS}{files}; grep agentenv /etc/passwd /etc/group || true") == ""
