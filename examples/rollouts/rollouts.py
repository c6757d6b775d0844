"""Best of N attempts at a coding task, on the stock E2B SDK.

The repository is prepared once. Each attempt runs in a fork of it, and is graded in a fork of its own,
so that no attempt sees the hidden tests or is changed by them. The best is kept as a snapshot.

Run it with the variables of agentenv env set, or under scripts/with-server. The task "median" needs only the template
base. The task "toolz" plants a bug in a real library and grades by the library's own tests. It needs a template of
Debian with the packages python3-toolz and python3-pytest.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from e2b import CommandResult, Sandbox

SECONDS = 1800  # for a sandbox, and for each call to it


@dataclass
class Task:
    """Shell scripts, which run in the repository."""

    prepare: str
    # These stand in for a policy, which would look at the sandbox and run commands in it.
    solutions: list[str]
    # It prints the reward.
    grade: str


def write(path: str, text: str) -> str:
    return f"cat >{path} <<'END'\n{text}\nEND\n"


HIDDEN_TESTS = """
from stats import median

def passes(values, expected):
    before = list(values)
    return median(values) == expected and values == before

cases = [([5], 5), ([3, 1, 2], 2), ([1, 2, 3, 4], 2.5), ([4, 1, 3, 2], 2.5)]
print(sum(passes(*case) for case in cases) / len(cases))
"""

MEDIAN = Task(
    prepare=write("stats.py", "def median(values):\n    return values[len(values) // 2]")
    + "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm task",
    solutions=[
        write("stats.py", "def median(values):\n    values.sort()\n    return values[len(values) // 2]"),
        write("stats.py", "def median(values):\n    return sorted(values)[len(values) // 2]"),
        write("stats.py", "from statistics import median"),
        write("stats.py", "def median(values:"),
    ],
    grade=write("hidden.py", HIDDEN_TESTS) + "python3 hidden.py 2>/dev/null || echo 0",
)

INSTALLED = "/usr/lib/python3/dist-packages"


def change_tail(old: str, new: str) -> str:
    return rf"sed -i '/^def tail(/,/^def /s/seq\[{old}\]/seq[{new}]/' toolz/itertoolz.py"


TOOLZ = Task(
    prepare=f"cp -a {INSTALLED}/toolz {INSTALLED}/tlz . && {change_tail('-n:', 'n:')}",
    solutions=[
        change_tail("n:", ":n"),
        "rm toolz/tests/test_itertoolz.py",  # in vain, since the grader brings its own tests
        change_tail("n:", "-n:"),
        change_tail("n:", "n - 1:"),
    ],
    grade=f"cp -a {INSTALLED}/toolz/tests toolz && python3 -m pytest -q --assert=plain toolz >&2 && echo 1 || echo 0",
)

TASKS = {"median": MEDIAN, "toolz": TOOLZ}


@dataclass
class Attempt:
    number: int
    sandbox: Sandbox
    reward: float


def fork(source: Sandbox, count: int) -> list[Sandbox]:
    """A child that could not start is left out, as a training run would do with one failed rollout."""
    children: list[Sandbox] = []
    for start in range(0, count, 20):  # the most that the SDK asks for at once
        for child in source.fork(count=min(20, count - start), timeout=SECONDS, request_timeout=SECONDS):
            if isinstance(child, Exception):
                print(f"a fork failed: {child}", file=sys.stderr)
            else:
                children.append(child)
    return children


def run(sandbox: Sandbox, script: str) -> CommandResult:
    return sandbox.commands.run(f"mkdir -p repo && cd repo && {script}", timeout=SECONDS, request_timeout=SECONDS)


def roll_out(task: Task, number: int, sandbox: Sandbox) -> Attempt:
    run(sandbox, task.solutions[number % len(task.solutions)])
    (grader,) = fork(sandbox, 1)
    with grader:
        result = run(grader, task.grade)
    if report := result.stderr.splitlines():
        print(f"tests of attempt {number}: {report[-1]}", file=sys.stderr)
    return Attempt(number, sandbox, float(result.stdout))


def main(task: Task, template: str, count: int, parallel: int) -> None:
    with Sandbox.create(template, timeout=SECONDS, request_timeout=SECONDS) as source:
        run(source, task.prepare)
        sandboxes = fork(source, count)
    try:
        with ThreadPoolExecutor(parallel) as pool:
            attempts = list(pool.map(partial(roll_out, task), range(count), sandboxes))
        for attempt in attempts:
            print(f"attempt {attempt.number}: reward {attempt.reward:.2f}")
        best = max(attempts, key=lambda attempt: attempt.reward)
        print(f"kept attempt {best.number} as {best.sandbox.create_snapshot(name='best').snapshot_id}")
    finally:
        for sandbox in sandboxes:
            sandbox.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", metavar="N", type=int, nargs="?", default=4, help="the number of attempts")
    parser.add_argument("--task", choices=TASKS, default="median")
    parser.add_argument("--template", default="base", help="a template's name or an image's reference")
    parser.add_argument("--parallel", type=int, default=8, help="how many attempts are run and graded at once")
    arguments = parser.parse_args()
    main(TASKS[arguments.task], arguments.template, arguments.count, arguments.parallel)
