"""Keeps every CPU from all other processes for some seconds. The kernel still answers the network."""

import os
import sys
import time
from pathlib import Path

end = time.monotonic() + int(sys.argv[1])
# Or the kernel would keep a twentieth of the time for the others.
for share in Path("/sys/kernel/debug/sched").glob("fair_server/*/runtime"):
    share.write_text("0")
Path("/proc/sys/kernel/sched_rt_runtime_us").write_text("-1")
for cpu in os.sched_getaffinity(0):
    if os.fork() == 0:
        os.sched_setaffinity(0, {cpu})
        time.sleep(1)
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        while time.monotonic() < end:
            pass
        os._exit(0)
os.wait()
