"""Runs in a guest: prints the time and fresh bytes of /dev/urandom. A fork can split one line at most."""

import time

with open("/dev/urandom", "rb", buffering=0) as source:
    while True:
        print(time.time_ns(), source.read(8).hex(), flush=True)
        time.sleep(0.02)
