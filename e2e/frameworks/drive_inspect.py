"""Runs Inspect's own checks of a sandbox provider, and prints as JSON how each has failed, or null."""

import asyncio
import json

from inspect_ai.util._sandbox import self_check
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment


async def main() -> None:
    failures: dict[str, str | None] = {}
    await E2BSandboxEnvironment.task_init("checks", None)
    try:
        sandbox = (await E2BSandboxEnvironment.sample_init("checks", None, {}))["default"]
        for name, check in vars(self_check).items():
            if name.startswith("test_"):
                (outcome,) = await asyncio.gather(check(sandbox), return_exceptions=True)
                failures[name.removeprefix("test_")] = repr(outcome)[:500] if outcome else None
    finally:
        await E2BSandboxEnvironment.task_cleanup("checks", None, cleanup=True)
    print(json.dumps(failures))


asyncio.run(main())
