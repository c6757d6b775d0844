"""Runs a program with ten times the SDK's time limits. Inspect gives Docker's commands 10 s, too few for emulation.

usage: patient_inspect.py PROGRAM [ARGUMENT...]
"""

import runpy
import sys
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from e2b import connection_config
from e2b.sandbox_async.commands.command import Commands

FACTOR = 10
run: Callable[..., Any] = Commands.run


async def run_patiently(*args: Any, timeout: float = 60, **options: Any) -> Any:
    return await run(*args, timeout=FACTOR * timeout, **options)


connection_config.REQUEST_TIMEOUT *= FACTOR
del sys.argv[0]
with patch.object(Commands, "run", run_patiently):
    runpy.run_path(sys.argv[0], run_name="__main__")
