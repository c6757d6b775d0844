"""Best of N attempts at a coding task, on the stock E2B SDK.

The repository is prepared once. Each attempt runs in a fork of it, and is graded in a fork of its own,
so that no attempt sees the hidden tests or is changed by them. The best is kept as a snapshot.

usage: python rollouts.py [N]    (with the variables of agentenv env set, or under scripts/with-server)
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from e2b import Sandbox

TASK = "def median(values):\n    return values[len(values) // 2]\n"

HIDDEN_TESTS = """
from stats import median

def passes(values, expected):
    before = list(values)
    return median(values) == expected and values == before

cases = [([5], 5), ([3, 1, 2], 2), ([1, 2, 3, 4], 2.5), ([4, 1, 3, 2], 2.5)]
print(sum(passes(*case) for case in cases) / len(cases))
"""

# These stand in for a policy, which would look at the sandbox and run commands in it.
SOLUTIONS = [
    "def median(values):\n    values.sort()\n    return values[len(values) // 2]\n",
    "def median(values):\n    return sorted(values)[len(values) // 2]\n",
    "from statistics import median\n",
    "def median(values:\n",
]


@dataclass
class Attempt:
    number: int
    sandbox: Sandbox
    reward: float


def fork(source: Sandbox, count: int) -> list[Sandbox]:
    """A child that could not start is left out, as a training run would do with one failed rollout."""
    children: list[Sandbox] = []
    for start in range(0, count, 20):  # the most that the SDK asks for at once
        for child in source.fork(count=min(20, count - start), timeout=600):
            if isinstance(child, Exception):
                print(f"a fork failed: {child}", file=sys.stderr)
            else:
                children.append(child)
    return children


def prepare(sandbox: Sandbox) -> None:
    sandbox.files.write("repo/stats.py", TASK)
    sandbox.commands.run("cd repo && git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm task")


def grade(attempt: Sandbox) -> float:
    (grader,) = fork(attempt, 1)
    with grader:
        grader.files.write("repo/hidden.py", HIDDEN_TESTS)
        return float(grader.commands.run("python3 repo/hidden.py 2>/dev/null || echo 0").stdout)


def roll_out(number: int, sandbox: Sandbox) -> Attempt:
    sandbox.files.write("repo/stats.py", SOLUTIONS[number % len(SOLUTIONS)])
    return Attempt(number, sandbox, grade(sandbox))


def main(count: int) -> None:
    with Sandbox.create(timeout=600) as source:
        prepare(source)
        sandboxes = fork(source, count)
    try:
        with ThreadPoolExecutor(8) as pool:
            attempts = list(pool.map(roll_out, range(count), sandboxes))
        for attempt in attempts:
            print(f"attempt {attempt.number}: reward {attempt.reward:.2f}")
        best = max(attempts, key=lambda attempt: attempt.reward)
        print(f"kept attempt {best.number} as {best.sandbox.create_snapshot(name='best').snapshot_id}")
    finally:
        for sandbox in sandboxes:
            sandbox.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4)
