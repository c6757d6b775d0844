"""A sandbox agent of the OpenAI Agents SDK adds up a file. docs/frameworks.md says how to run it."""

import asyncio
from pathlib import Path

from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

AMOUNTS = Path(__file__).parent.parent / "amounts.txt"
COMMAND = "awk '{ sum += $1 } END { print sum }' amounts.txt >total.txt"

# Put the name of a real model in its place.
MODEL = ScriptedModel([[function_call("exec_command", {"cmd": COMMAND}, call_id="1")], [assistant_message("Done.")]])


async def main() -> None:
    agent = SandboxAgent(name="Clerk", model=MODEL, capabilities=[Shell()])
    manifest = Manifest(entries={"amounts.txt": File(content=AMOUNTS.read_bytes())})
    options = E2BSandboxClientOptions(sandbox_type="e2b", template="base")
    async with await E2BSandboxClient().create(manifest=manifest, options=options) as session:
        config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
        await Runner.run(agent, "Write the sum of amounts.txt to total.txt.", run_config=config)
        total = await session.read(Path("total.txt"))
        print("total:", int(total.read()))


if __name__ == "__main__":
    asyncio.run(main())
