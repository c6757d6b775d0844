"""The soak run on three nodes, while nodes, etcd and the S3 store are killed and cut off.

usage: python -m cluster.soak MINUTES [SEED]    (make soak-cluster does this)

A sandbox may go back to any state since the last whose upload was reported complete, and to none before.
"""

import random
import sys
import threading
import time
import traceback
from typing import Any

from harness import Server, eventually
from model import keeper_template
from soak.chaos import Chaos
from soak.client import Box, Client, WrongError
from soak.crew import drive, finish

from cluster.site import ETCD_PORT, LEASE, PEER_PORT, S3_PORT, Node, Site, balancer, open_site

CLIENTS = 3
SETTINGS = 'limits.max_running = 16\nsandbox.guest_timeout_seconds = 100\n[s3]\nmax_local_size = "64MiB"'
CUTS = {
    "isolate": (ETCD_PORT, PEER_PORT, S3_PORT),
    "cut etcd": (ETCD_PORT,),
    "cut s3": (S3_PORT,),
    "cut peers": (PEER_PORT,),
}


class SiteChaos(Chaos):
    def __init__(self, server: Server, rng: random.Random, site: Site, nodes: list[Node]) -> None:
        super().__init__(server, rng)
        self.site, self.nodes = site, nodes
        self.victim: Node | None = None

    def run(self, stop: threading.Event, interval: float) -> None:
        faults: list[str] = []
        while not stop.wait(self.rng.uniform(0.5, 1.5) * interval):
            faults = faults or self.rng.sample(["node", "node", "etcd", "s3", "drain", "api", *CUTS], 10)
            fault, node = faults.pop(), self.rng.choice(self.nodes)
            with self.truce:
                lethal, self.disturbed, self.victim = self.lethal, float("inf"), node
            if fault in ("node", "isolate", "cut etcd", "api"):
                self.lethal = self.disturbed
            print(time.strftime("%X"), fault, node.name, flush=True)
            self.hit(fault, node, self.rng.choice([3, LEASE, 2.5 * LEASE]))
            for each in self.nodes:
                eventually(each.healthy, f"{each.name} serves")
                eventually(lambda each=each: each.run("gc").returncode == 0, "all is back")  # type: ignore[misc]
            self.counts[fault] += 1
            self.disturbed, self.victim = time.monotonic(), None
            self.lethal = self.disturbed if self.lethal != lethal else lethal

    def hit(self, fault: str, node: Node, seconds: float) -> None:
        if fault in CUTS:
            node.cut(*CUTS[fault])
            time.sleep(seconds)
            node.heal()
        elif fault == "drain":
            node.run("node", "drain", node.name)  # it may find no room
            node.cli("node", "undrain", node.name)
        elif fault == "api":
            node.crash()
        else:
            killed = node if fault == "node" else self.site.etcd if fault == "etcd" else self.site.s3
            killed.kill()
            time.sleep(seconds)
            killed.start()


class Gateways(Server):
    """Calls go to any node, but lists come from one that is not cut off."""

    chaos: SiteChaos

    def listed(self) -> dict[str, Any]:
        return next(node for node in self.chaos.nodes if node is not self.chaos.victim).listed()


class ClusterClient(Client):
    def __init__(self, name: str, server: Server, chaos: Chaos, rng: random.Random) -> None:
        super().__init__(name, server, chaos, rng, {})
        # Those whose present pause has been reported uploaded, and so cannot be lost.
        self.safe: set[str] = set()

    def use_image(self, _: object) -> None:
        self.insist(self.settle)

    def pause(self, box: Box, memory: bool = True) -> None:
        saved, promised = box.saved | box.content, box.promised
        super().pause(box, memory)
        box.saved, box.promised = saved, promised
        for _ in range(self.rng.choice([0, 30, 30])):
            if self.server.request("GET", f"/sandboxes/{box.name}").body.get("uploaded"):
                box.saved, box.promised = set(box.content), True
                self.safe.add(box.name)
                self.counts["uploads reported"] += 1
                return
            time.sleep(0.1)

    def snapshot(self, box: Box) -> None:
        saved, promised, (content,) = set(box.saved), box.promised, box.content
        try:
            super().snapshot(box)
        finally:  # the snapshot is safe, but the cluster may not hear that the sandbox can go back to it
            box.saved, box.promised = saved | {content}, promised

    def resume(self, box: Box) -> None:
        self.safe.discard(box.name)
        super().resume(box)

    def roll_back(self, box: Box, named: bool = True) -> None:
        promised = box.promised
        self.safe.discard(box.name)
        try:
            super().roll_back(box, named)
        finally:
            box.promised = box.promised and (named or promised)

    def settle(self) -> None:
        """During a fault lists can be behind, so only a loss is acted on."""
        began = time.monotonic()
        listed = self.server.listed()
        for box in list(self.boxes):
            if listed.get(box.name, {}).get("state") == "lost":
                if box.name in self.safe:
                    raise WrongError(f"{box.name} is lost, though its pause was uploaded: {listed[box.name]['reason']}")
                box.states.add("running")
                self.recover(box, listed[box.name])
        if not self.chaos.excuses_error(began):
            with self.chaos.truce:
                if not self.chaos.excuses_error(began):
                    return super().settle()
        for box in self.boxes:
            if box.doubted and box.states == {"running"}:
                self.check(box)
            elif len(box.states) > 1:
                raise RuntimeError(f"the state of {box.name} is open until the fault is over")


def soak(site: Site, minutes: float, seed: int) -> None:
    nodes = site.cluster(SETTINGS)
    keeper_template(nodes[0].create(), "keeper", ballast=True)
    for node in nodes * 2:
        node.cli("gc")
    baseline = set(site.s3.keys("all/chunks/"))
    with balancer(nodes) as env:
        server = Gateways(env)
        server.chaos = chaos = SiteChaos(server, random.Random(seed), site, nodes)
        clients = [ClusterClient(f"client{n}", server, chaos, random.Random(f"{seed} {n}")) for n in range(CLIENTS)]
        drive(clients, chaos, 20, minutes)
        eventually(lambda: not chaos.excuses_error(time.monotonic()), "the last fault is over")
        running = [s for s in server.listed().values() if s["state"] == "running"]
        assert sum(node.status()["running"] for node in nodes) == len(running), "a sandbox has two owners, or none"
        for node in nodes:
            print(node.cli("fsck"))
        finish(server, clients, chaos)

    def cleared() -> bool:
        for node in nodes:
            node.cli("gc")
        return (
            not any(node.status()["slots"]["busy"] for node in nodes) and set(site.s3.keys("all/chunks/")) <= baseline
        )

    eventually(cleared, "no VM and no chunk is left over")


def main() -> int:
    minutes, seed = float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else random.randrange(1 << 32)
    print(f"soak of {minutes:g} minutes on three nodes: SEED={seed}", flush=True)
    with open_site() as site:
        try:
            soak(site, minutes, seed)
        except Exception:
            print(site.logs(80))
            traceback.print_exc(file=sys.stdout)
            print(f"FAILED: SEED={seed}")
            return 1
    print(f"passed: SEED={seed}")
    return 0


sys.exit(main())
