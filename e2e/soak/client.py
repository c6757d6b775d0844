"""One client of the soak run, with a model of its own sandboxes and snapshots."""

import collections
import contextlib
import hashlib
import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from e2b import Sandbox
from harness import PATIENCE, Server, sh
from model import EMPTY, ask, changed, shift_ballast, sums

from soak.chaos import Chaos

T = TypeVar("T")

MAX_SANDBOXES, MAX_SNAPSHOTS = 4, 3
TRUCE_AFTER = 45


class WrongError(Exception):
    """Something that no fault excuses."""


@dataclass
class Box:
    sandbox: Sandbox
    # What it may hold, and what it may go back to. There are several only after a call whose outcome is unknown.
    content: set[bytes]
    saved: set[bytes] = field(default_factory=set)
    pending: int | None = None  # the seed of changes that are in content, and perhaps not yet in the guest
    doubted: bool = True  # until its content has been checked
    promised: bool = False  # a pause or snapshot of it has been acknowledged
    states: set[str] = field(default_factory=lambda: {"running"})
    seen: float = field(default_factory=time.monotonic)  # when it was last known not to be lost

    @property
    def name(self) -> str:
        return str(self.sandbox.sandbox_id)


class Client:
    def __init__(self, name: str, server: Server, chaos: Chaos, rng: random.Random, images: dict[str, bytes]) -> None:
        self.name, self.server, self.chaos, self.rng, self.images = name, server, chaos, rng, images
        self.boxes: list[Box] = []
        self.snapshots: dict[str, bytes] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self.story: collections.deque[str] = collections.deque(maxlen=30)
        self.numbers = itertools.count()

    @contextlib.contextmanager
    def excusable(self, began: float) -> Iterator[None]:
        try:
            yield
        except WrongError:
            raise
        except Exception as error:
            self.story.append(f"{time.strftime('%X')} failed: {error!r:.200}")
            if not self.chaos.excuses_error(began):
                raise WrongError(f"a call failed with no fault to blame: {error!r}") from error
            self.counts["failed calls"] += 1
            time.sleep(0.3)

    def insist(self, call: Callable[[], T]) -> T:
        """On a slow host faults can come faster than a call ends, so after a while it gets a truce."""
        deadline = time.monotonic() + TRUCE_AFTER
        while time.monotonic() < deadline:
            with self.excusable(time.monotonic()):
                return call()
        with self.chaos.truce:
            self.counts["truces"] += 1
            while True:
                with self.excusable(time.monotonic()):
                    return call()

    def post(self, box: Box, action: str, body: dict[str, Any]) -> Any:
        reply = self.server.request("POST", f"/sandboxes/{box.name}/{action}", body)
        if reply.status >= 300:
            raise RuntimeError(f"{action}: {reply.body}")
        return reply.body

    def step(self) -> None:
        box = self.rng.choice(self.boxes) if self.boxes else None
        room = len(self.boxes) < MAX_SANDBOXES
        choices: dict[Callable[[Any], None], float] = {self.create: 1.5 * room, self.use_image: 0.5}
        if box and box.states == {"paused"}:
            choices |= {self.resume: 12, self.kill: 0.5, self.roll_back: 1}
        elif box:
            choices |= {self.change: 8, self.pause: 6, self.snapshot: 3, self.fork: 2 * room, self.kill: 0.7}
            choices |= {self.roll_back: 1, self.pause_disk: 0.4, self.tidy: 1}
        (operation,) = self.rng.choices(list(choices), list(choices.values()))
        self.story.append(f"{time.strftime('%X')} {operation.__name__} {box and box.name}")
        # A call on a sandbox that was lost earlier fails now.
        with self.excusable(min(time.monotonic(), box.seen) if box and "running" in box.states else time.monotonic()):
            operation(box)
            self.counts[operation.__name__] += 1
            return
        if box:
            box.doubted = True
        self.insist(self.settle)

    def check(self, box: Box) -> None:
        began = time.monotonic()
        verdict = shift_ballast(box.sandbox, 1 if box.pending else 0)
        if not verdict.startswith("ok "):
            raise WrongError(f"{box.name} has lost what it had not freed: {verdict}")
        found, box.pending = ask(box.sandbox, box.pending), None
        box.content = {content for content in box.content if sums(content) == found}
        if not box.content:
            raise WrongError(f"{box.name} has the wrong memory, direct file or buffered file: {found}")
        box.seen, box.doubted = began, False

    def settle(self) -> None:
        """Learn the outcome of what has failed, and bring back what was lost."""
        began = time.monotonic()
        listed = {name: s for name, s in self.server.listed().items() if s["metadata"]["client"] == self.name}
        for name in listed.keys() - {box.name for box in self.boxes}:  # from a create or fork whose answer was lost
            self.server.cli("rm", name)
        for box in list(self.boxes):
            state = listed.get(box.name, {}).get("state", "gone")
            if state == "lost" and "running" in box.states:
                self.recover(box, listed[box.name])
            elif state not in box.states:
                raise WrongError(f"{box.name} is {state}, and should be {box.states}")
            elif state == "gone":
                self.boxes.remove(box)
            elif state == "running" and not box.doubted:
                continue
            elif state == "paused":
                box.content &= box.saved
                box.states, box.seen = {state}, began
            else:
                box.states = {state}
                self.check(box)

    def recover(self, box: Box, listed: dict[str, Any]) -> None:
        if not self.chaos.excuses_loss(box.seen):
            raise WrongError(f"{box.name} was lost with no fault to blame: {listed['reason']}")
        self.counts["recoveries"] += 1
        box.pending, box.doubted = None, True
        if "savedAt" in listed:
            self.roll_back(box, named=False)
        elif box.promised:
            raise WrongError(f"{box.name} cannot go back to its pause or snapshot")
        else:
            self.kill(box)

    def create(self, _: object) -> None:
        template, content = self.rng.choice([("keeper", EMPTY), *self.snapshots.items()])
        began = time.monotonic()
        self.boxes.append(Box(self.server.create(template, metadata={"client": self.name}), {content}, seen=began))
        self.check(self.boxes[-1])

    def use_image(self, _: object) -> None:
        reference, data = self.rng.choice(sorted(self.images.items()))
        with self.server.create(reference, metadata={"client": self.name}) as sandbox:
            if sh(sandbox, "md5sum </data").split()[0] != hashlib.md5(data).hexdigest():
                raise WrongError(f"{reference} has the wrong content")

    def change(self, box: Box) -> None:
        box.pending = self.rng.randrange(1, 1 << 30)
        box.content = {changed(content, box.pending) for content in box.content}
        self.check(box)

    def pause(self, box: Box, memory: bool = True) -> None:
        box.states, box.saved = {"running", "paused"}, box.saved | box.content
        box.sandbox.pause(keep_memory=memory)
        box.states, box.saved, box.promised = {"paused"}, set(box.content), True

    def pause_disk(self, box: Box) -> None:
        self.pause(box, memory=False)

    def resume(self, box: Box) -> None:
        box.states, box.seen = {"running", "paused"}, time.monotonic()
        box.sandbox.connect(timeout=3600)
        box.states = {"running"}
        self.check(box)

    def snapshot(self, box: Box) -> None:
        name, (content,) = f"{self.name}-{next(self.numbers)}", box.content
        box.saved |= box.content
        box.sandbox.create_snapshot(name=name)
        self.snapshots[name], box.saved, box.promised = content, {content}, True
        if len(self.snapshots) > MAX_SNAPSHOTS:
            self.tidy(box)

    def tidy(self, box: Box) -> None:
        """Delete a snapshot, unless sandboxes made from it exist, and collect."""
        box.sandbox.set_timeout(3600)
        if self.snapshots:
            name = self.rng.choice(sorted(self.snapshots))
            content = self.snapshots.pop(name)
            if self.server.request("DELETE", f"/templates/{name}").status == 400:
                self.snapshots[name] = content
        self.server.cli("gc")

    def fork(self, box: Box) -> None:
        began = time.monotonic()
        children = box.sandbox.fork(count=self.rng.randint(1, 2), timeout=3600, request_timeout=PATIENCE)
        started = [Box(child, set(box.content), seen=began) for child in children if isinstance(child, Sandbox)]
        self.boxes += started
        for child in children:
            if isinstance(child, Exception):
                raise child
        for each in (box, *started):
            self.check(each)

    def roll_back(self, box: Box, named: bool = True) -> None:
        name, targets = "", box.saved
        if named:
            name, content = self.rng.choice([("keeper", EMPTY), *self.snapshots.items()])
            targets = {content}
        box.states, box.content, box.saved = box.states | {"running"}, box.content | targets, box.saved | targets
        began = time.monotonic()
        self.post(box, "rollback", {"snapshotID": name, "timeout": 3600})
        box.states, box.content, box.saved, box.promised, box.seen = (
            {"running"},
            set(targets),
            set(targets),
            True,
            began,
        )
        self.check(box)

    def kill(self, box: Box) -> None:
        box.states.add("gone")
        box.sandbox.kill()
        self.boxes.remove(box)

    def finish(self) -> None:
        """Restore every acknowledged pause and snapshot, then delete everything."""
        self.insist(self.settle)
        for box in list(self.boxes):
            if box.promised:
                self.roll_back(box, named=False)
                self.counts["restored at the end"] += 1
            self.kill(box)
        for name, content in self.snapshots.items():
            with self.server.create(name, metadata={"client": self.name}) as sandbox:
                self.check(Box(sandbox, {content}))
                self.counts["restored at the end"] += 1
