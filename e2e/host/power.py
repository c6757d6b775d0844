"""Every boot but the first: check the pause that the last boot ended with, make another, and cut the power at once."""

import os
import termios
from pathlib import Path

from appliance import Counter, host, installed, note, recall
from e2b import Sandbox
from harness import PATIENCE, fork, sh

TRY = int(os.environ["LAB_BOOT"]) - 1
LAST = int(os.environ["LAB_BOOTS"]) - 1


def test_a_pause_survives_a_power_cut():
    server = installed()
    if TRY == 1:
        sandbox = server.create()
        Counter(sandbox).start()
        sh(sandbox, "touch files")
    else:
        assert server.listed()[recall()["sandbox"]]["state"] == "paused"
        sandbox = Sandbox.connect(recall()["sandbox"], timeout=3600, **server.options)
    assert Counter(sandbox).read() == TRY
    assert sh(sandbox, "md5sum --check files 2>&1 || true").count(": OK") == 2 * (TRY - 1)
    if TRY == LAST:
        print(server.cli("fsck"))
        return

    sh(sandbox, f"for f in /dev/shm/{TRY} {TRY}; do head -c 1M /dev/urandom >$f; md5sum $f >>files; done; sync {TRY}")
    # A fork waits for no disk, so its child's pause has to make the layers below its own durable too.
    if TRY % 3 == 0:
        (sandbox,) = fork(sandbox, 1)
    note(sandbox=sandbox.sandbox_id)
    host("sync /root/notes.json /root")
    with open("/dev/console", "w") as console, Path("/proc/sysrq-trigger").open("w") as trigger:
        print(f"\nlab host: cutting the power, try {TRY}", file=console, flush=True)
        termios.tcdrain(console)
        sandbox.pause(request_timeout=PATIENCE)
        os.write(trigger.fileno(), b"b")
