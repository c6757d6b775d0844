"""A best-first search that checkpoints at each step, on the stock E2B SDK.

It looks for indexes that make a database's queries fast and fit in a budget. The database is in the memory of a
process in the sandbox, and a step builds one index in it. Each state that is worth going on from becomes a snapshot,
so trying a step costs only that step, however deep it is and however far the search has to back up.

It then reaches the same states again without snapshots, each by a replay from the start, and prints both costs.

Run it with the variables of agentenv env set, or under scripts/with-server. The template needs Python with sqlite3.
"""

import argparse
import heapq
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from e2b import Sandbox

SECONDS = 600  # for a sandbox, and for each call to it
# The first helps most, and leaves no room for another. A greedy search would stop there.
INDEXES = {
    "wide": "customer, amount, address",
    "customer": "customer",
    "product": "product",
    "day": "day",
}
# The goal is to bring the queries' work down to this share.
GOAL = 0.05

stopping = threading.Event()


@dataclass(frozen=True, order=True)
class State:
    """The one with the least work comes first."""

    work: int
    kib: int
    path: tuple[str, ...]

    def __str__(self) -> str:
        return f"{' + '.join(self.path) or 'no index':28} {self.work:7} instructions {self.kib:5} KiB"


@dataclass
class Player:
    """Acts in sandboxes, and counts what that takes."""

    template: str
    loads: int = 0
    steps: int = 0
    states: list[State] = field(default_factory=list)

    @contextmanager
    def sandbox(self, snapshot: str | None = None) -> Iterator[Sandbox]:
        """A sandbox from a snapshot, or else a new one in which the database has been loaded."""
        if stopping.is_set():
            sys.exit("stopped")
        with Sandbox.create(snapshot or self.template, timeout=SECONDS, request_timeout=SECONDS) as sandbox:
            if not snapshot:
                self.loads += 1
                sandbox.files.write("/tmp/database.py", Path(__file__).with_name("database.py").read_text())
                run(sandbox, "mkfifo /tmp/in /tmp/out && python3 /tmp/database.py")
            yield sandbox

    def advance(self, sandbox: Sandbox, done: tuple[str, ...], steps: tuple[str, ...]) -> State:
        self.steps += len(steps)
        script = "".join(f"CREATE INDEX by_{name} ON orders ({INDEXES[name]});" for name in steps)
        work, kib = run(sandbox, f"echo {shlex.quote(script)} >/tmp/in && cat /tmp/out").split()
        self.states.append(State(int(work), int(kib), done + steps))
        return self.states[-1]


def run(sandbox: Sandbox, script: str) -> str:
    return sandbox.commands.run(script, timeout=SECONDS, request_timeout=SECONDS).stdout


def search(player: Player, budget: int) -> State | None:
    frontier: list[tuple[State, str]] = []
    with ExitStack() as snapshots:

        def checkpoint(sandbox: Sandbox, state: State) -> None:
            snapshot = sandbox.create_snapshot(request_timeout=SECONDS).snapshot_id
            snapshots.callback(Sandbox.delete_snapshot, snapshot)
            heapq.heappush(frontier, (state, snapshot))

        with player.sandbox() as sandbox:
            start = player.advance(sandbox, (), ())
            checkpoint(sandbox, start)
        while frontier:
            parent, snapshot = heapq.heappop(frontier)
            print(f"from {parent}", flush=True)
            for name in INDEXES:
                # The order of the indexes makes no difference.
                if any({*parent.path, name} == set(tried.path) for tried in player.states):
                    continue
                with player.sandbox(snapshot) as sandbox:
                    state = player.advance(sandbox, parent.path, (name,))
                    print(f"     {state}{'  over budget' if state.kib > budget else ''}", flush=True)
                    if state.kib > budget:
                        continue
                    if state.work <= GOAL * start.work:
                        return state
                    checkpoint(sandbox, state)
    return None


def replay(player: Player, states: list[State]) -> None:
    for state in states:
        with player.sandbox() as sandbox:
            if (again := player.advance(sandbox, (), state.path)) != state:
                sys.exit(f"the search had {state}, but its replay has {again}")


def main(template: str, budget: int) -> None:
    searcher, replayer = Player(template), Player(template)
    began = time.monotonic()
    found = search(searcher, budget)
    searched = time.monotonic() - began
    print(f"found: {' + '.join(found.path)}" if found else f"no indexes reach the goal in {budget} KiB")

    print(f"replaying the {len(searcher.states)} states from the start", flush=True)
    began = time.monotonic()
    replay(replayer, searcher.states)
    replayed = time.monotonic() - began

    for title, loads, steps, seconds in [
        ("with checkpoints", searcher.loads, searcher.steps, searched),
        ("with replays", replayer.loads, replayer.steps, replayed),
        ("saved", replayer.loads - searcher.loads, replayer.steps - searcher.steps, replayed - searched),
    ]:
        print(f"{title:16} {loads:3} loads {steps:3} steps {seconds:6.1f} s")


def stop_soon(number: int, _: object) -> None:
    """An exception in the middle of a call would lose the ID of what that call makes. A second signal does not wait."""
    stopping.set()
    signal.signal(number, signal.default_int_handler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--budget", metavar="KIB", type=int, default=700, help="the room for indexes")
    parser.add_argument("--template", default="base", help="a template's name or an image's reference")
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, stop_soon)
    signal.signal(signal.SIGTERM, stop_soon)
    main(arguments.template, arguments.budget)
