"""Leaves a small run to look at in the dashboard: forks that each patch a function, with their rewards as labels."""

import subprocess

from e2b import CommandExitException, Sandbox

SOURCE = '''def median(values):
    """The middle value, or the mean of the two in the middle."""
    middle = len(values) // 2
    return values[middle]
'''
GRADER = """from stats import median
cases = [([1, 2, 3], 2), ([9, 1, 5], 5), ([1, 2, 3, 4], 2.5), ([8, 2, 6, 4], 5), ([7], 7)]
print(sum(median(values) == want for values, want in cases) / len(cases))
"""
PATCHES = {
    "sort": "sed -i '/middle = /i\\    values = sorted(values)' stats.py",
    "mean": "sed -i 's/return .*/return (values[middle] + values[~middle]) \\/ 2/' stats.py",
    "first": "sed -i 's/return .*/return values[0]/' stats.py",
    "typo": "sed -i 's/len(/length(/' stats.py",
}
DAY = 24 * 3600


def grade(sandbox: Sandbox, patch: str) -> float:
    try:
        reward = float(sandbox.commands.run("python3 -B grade.py").stdout)
    except CommandExitException:
        reward = 0
    subprocess.run(["agentenv", "label", sandbox.sandbox_id, f"reward={reward:g}", f"patch={patch}"], check=True)
    print(f"{sandbox.sandbox_id}  {patch:6} {reward:g}", flush=True)
    return reward


def branch(source: Sandbox, patches: list[str]) -> list[tuple[str, Sandbox]]:
    """Try each patch in a fork, and return the attempts with the best first."""
    attempts, rewards = {}, {}
    for patch, child in zip(patches, source.fork(count=len(patches), timeout=DAY), strict=True):
        if isinstance(child, Exception):
            raise child
        child.commands.run(PATCHES[patch])
        attempts[patch], rewards[patch] = child, grade(child, patch)
    return sorted(attempts.items(), key=lambda attempt: -rewards[attempt[0]])


root = Sandbox.create(timeout=DAY, metadata={"run": "demo"})
root.files.write("stats.py", SOURCE)
root.files.write("grade.py", GRADER)
grade(root, "none")
first = branch(root, list(PATCHES))
for used, attempt in first[:2]:
    (_, best), *others = branch(attempt, [patch for patch in PATCHES if patch != used])
    best.create_snapshot()
    for _, other in others:
        other.pause()
for _, attempt in first[2:]:
    attempt.kill()
root.kill()
