"""Runs the clients of a soak side by side."""

import collections
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from harness import Server

from soak.chaos import Chaos
from soak.client import Client


def drive(clients: Sequence[Client], chaos: Chaos, interval: float, minutes: float) -> None:
    """Stop at the first failure. interval is the mean time between faults."""
    stop = threading.Event()

    def work(client: Client) -> None:
        try:
            while not stop.is_set():
                client.step()
        except Exception:
            print(f"{client.name} did:", *client.story, sep="\n")
            raise

    with ThreadPoolExecutor() as pool:
        tasks = [*(pool.submit(work, client) for client in clients), pool.submit(chaos.run, stop, interval)]
        wait(tasks, minutes * 60, FIRST_EXCEPTION)
        stop.set()
        for task in tasks:
            task.result()


def finish(server: Server, clients: Sequence[Client], chaos: Chaos) -> None:
    """Restore all that was promised, delete it, and print what was done."""
    for client in clients:
        client.finish()
    for snapshot in server.cli("snapshot", "ls", "--quiet").split():
        if "/client" in snapshot:
            server.cli("snapshot", "rm", snapshot)
    print("faults:", dict(chaos.counts))
    print("operations:", dict(sum((client.counts for client in clients), collections.Counter[str]())))
