"""An evaluation of Inspect has an agent add up a file. docs/frameworks.md says how to run it.

usage: example.py [DOCKERFILE | COMPOSE_FILE]
"""

import sys
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxEnvironmentSpec, sandbox

AMOUNTS = Path(__file__).parent.parent / "amounts.txt"
COMMAND = "awk '{ sum += $1 } END { print sum }' amounts.txt >total.txt"

SCRIPT = [ModelOutput.for_tool_call("model", "bash", {"command": COMMAND}), ModelOutput.from_content("model", "Done.")]
# Put the name of a real model in its place.
MODEL = get_model("mockllm/model", custom_outputs=SCRIPT)


@scorer(metrics=[accuracy()])
def total_in_sandbox() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        total = (await sandbox().read_file("total.txt")).strip()
        return Score(value=CORRECT if total == target.text else INCORRECT, answer=total)

    return score


def main(config: str | None = None) -> None:
    sample = Sample(
        input="Write the sum of amounts.txt to total.txt.",
        files={"amounts.txt": str(AMOUNTS)},
        target=str(sum(map(int, AMOUNTS.read_text().split()))),
    )
    task = inspect_ai.Task(
        dataset=[sample],
        solver=[use_tools(bash()), generate()],
        scorer=total_in_sandbox(),
        sandbox=SandboxEnvironmentSpec("e2b", config),
    )
    (log,) = inspect_ai.eval(task, model=MODEL, display="none")
    if log.error:
        sys.exit(log.error.traceback)
    for done in log.samples or []:
        for score in (done.scores or {}).values():
            print("score:", score.value)
            print("total:", score.answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
