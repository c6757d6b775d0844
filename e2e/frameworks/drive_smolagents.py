"""Has an agent install a package, call a tool, fail and draw. Prints what it saw as JSON.

usage: drive_smolagents.py INDEX_URL
"""

import json
import sys
from urllib.parse import urlsplit

from example import ScriptedModel
from smolagents import CodeAgent, LogLevel, tool
from smolagents.memory import ActionStep


@tool
def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: The number.
    """
    return 2 * number


model = ScriptedModel(
    "import parcel; print(double(parcel.WEIGHT))",
    "1 / 0",
    "import PIL.Image; final_answer(PIL.Image.new('RGB', (parcel.WEIGHT, 2)))",
)
envs = {"PIP_INDEX_URL": sys.argv[1], "PIP_TRUSTED_HOST": urlsplit(sys.argv[1]).hostname}
with CodeAgent(
    tools=[double],
    model=model,
    additional_authorized_imports=["parcel"],
    executor_type="e2b",
    executor_kwargs={"envs": envs},
    verbosity_level=LogLevel.OFF,
) as agent:
    picture = agent.run("Weigh the parcel.")
steps = [step for step in agent.memory.steps if isinstance(step, ActionStep)]
print(json.dumps({"printed": steps[0].observations, "error": str(steps[1].error), "size": picture.to_raw().size}))
