"""What has to be said in each kernel's own language."""

import json
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent


@dataclass
class Dialect:
    argv: list[str]
    # Code that sets a variable, or with None unsets it.
    assign: Callable[[str, str | None], str]
    # Code that gives the generators of random numbers a state that no other copy of the VM has.
    reseed: str
    warm_up: str = ""


def python_assign(name: str, value: str | None) -> str:
    environ = "__import__('os').environ"
    return f"{environ}.pop({name!r}, None)" if value is None else f"{environ}[{name!r}] = {value!r}"


def javascript_assign(name: str, value: str | None) -> str:
    target = f"process.env[{json.dumps(name)}]"
    return f"delete {target};" if value is None else f"{target} = {json.dumps(value)};"


def bash_assign(name: str, value: str | None) -> str:
    if not re.fullmatch(r"[a-zA-Z_]\w*", name, re.ASCII):
        return ":"  # a shell has no such variable
    return f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"


def kernel(file: str, *args: str) -> list[str]:
    # ipykernel would load a debugger that no client can reach.
    prepare = f"import runpy, sys; sys.modules['debugpy'] = None; sys.path.append({str(HERE.parent)!r})"
    run = f"{prepare}; runpy.run_path({str(HERE / file)!r}, run_name='kernel')"
    return [sys.executable, "-P", "-c", run, *args, "-f", "{connection_file}"]


DIALECTS = {
    "python": Dialect(
        kernel("python_kernel.py"),
        python_assign,
        "get_ipython().kernel.reseed()",
        "get_ipython().kernel.warm_up()",
    ),
    "javascript": Dialect(kernel("child_kernel.py", "javascript"), javascript_assign, "__agentenv.reseed();"),
    "bash": Dialect(kernel("child_kernel.py", "bash"), bash_assign, "RANDOM=$SRANDOM"),
}
ALIASES = {"js": "javascript", "python3": "python", "sh": "bash"}
