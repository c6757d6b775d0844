"""Contexts, each of which is a Jupyter kernel."""

import asyncio
import contextlib
import json
import os
import queue
import re
import tempfile
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from tornado.web import HTTPError

from .dialects import ALIASES, DIALECTS

DEFAULT_CWD = "/home/user"
MAX_CONTEXTS = 64
START_SECONDS = 600
# How long a cell whose client has left may ignore interrupts before its kernel is replaced.
INTERRUPT_SECONDS = 30
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
COLOUR = re.compile(r"\x1b\[[0-9;]*m")

Line = dict[str, Any]
Send = Callable[[Line], Awaitable[None]]


class RefusedError(HTTPError):
    def __init__(self, text: str, status: int = 400) -> None:
        super().__init__(status)
        self.text = text


async def sandbox_variables() -> dict[str, str]:
    """This process is older than the sandbox, so it asks the agent."""
    reader, writer = await asyncio.open_unix_connection("\0agentenv/v1/variables")
    with contextlib.closing(writer):
        return dict(json.loads(await reader.read()))


def error_line(name: str, value: str, traceback: str = "") -> Line:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def translate(kind: str, content: Line) -> Line | None:
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind == "error":
        return error_line(content["ename"], content["evalue"], COLOUR.sub("", "\n".join(content["traceback"])))
    if kind in ("execute_result", "display_data"):
        line: Line = {"type": "result", "is_main_result": kind == "execute_result"}
        for mime, value in content["data"].items():
            if mime in FORMATS:
                line[FORMATS[mime]] = value.strip() if mime in ("image/png", "image/jpeg") else value
            else:
                line.setdefault("extra", {})[mime] = value
        return line
    return None


class Specs(KernelSpecManager):
    """Ours by language, then whatever kernels the sandbox has installed."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        if dialect := DIALECTS.get(normal(kernel_name)):  # the manager renames python
            return KernelSpec(argv=dialect.argv, language=kernel_name, display_name=kernel_name)
        installed = [KernelSpecManager.get_kernel_spec(self, name) for name in sorted(self.find_kernel_specs())]
        for spec in installed:
            if kernel_name in (spec.language.lower(), os.path.basename(spec.resource_dir)):
                return spec
        raise RefusedError(f"there is no kernel for {kernel_name!r}; use {', '.join(DIALECTS)}, or install one")


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self.dialect = DIALECTS.get(language)
        self.turn = asyncio.Lock()
        self.removed = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def start(self) -> None:
        # Sockets in a private folder, since the proxy can reach ports on loopback.
        self.folder = tempfile.TemporaryDirectory(dir="/dev/shm")
        self.manager = AsyncKernelManager(
            kernel_name=self.language,
            kernel_spec_manager=Specs(),
            transport="ipc",
            ip=f"{self.folder.name}/socket",
            connection_file=f"{self.folder.name}/kernel.json",
        )
        # What the kernel has been told. Only another's kernel, which cannot be told later, gets it at its start.
        self.variables = {} if self.dialect else await sandbox_variables()
        await self.manager.start_kernel(cwd=self.cwd, env=dict(os.environ) | self.variables)
        self.client = self.manager.client()
        self.client.start_channels(stdin=False, hb=False, control=False)
        try:
            await self.client.wait_for_ready(START_SECONDS)
        except RuntimeError as error:
            await self.stop()
            raise RefusedError(f"the kernel for {self.language} did not start: {error}", 500) from error

    async def kill(self) -> None:
        """This also ends a cell that has the turn."""
        manager = self.manager
        with contextlib.suppress(RuntimeError):  # it has been stopped
            await manager.signal_kernel(9)
        # A killed process counts as alive until it has freed its memory.
        while await manager.is_alive():
            await asyncio.sleep(0.01)

    async def stop(self) -> None:
        self.client.stop_channels()
        await self.manager.shutdown_kernel(now=True)
        self.folder.cleanup()

    async def restart(self) -> None:
        await self.kill()
        async with self.turn:
            if not self.removed and not await self.manager.is_alive():
                await self.stop()
                await self.start()

    def preamble(self, variables: dict[str, str]) -> str:
        """The code that brings the kernel from the last cell's variables, and sandbox, to these."""
        if not self.dialect:
            return ""
        changed = [name for name in self.variables | variables if self.variables.get(name) != variables.get(name)]
        code = [self.dialect.assign(name, variables.get(name, os.environ.get(name))) for name in changed]
        self.variables = variables
        return "\n".join([*code, self.dialect.reseed] if "E2B_SANDBOX_ID" in changed else code)

    async def execute(self, code: str, variables: dict[str, str], send: Send, left: asyncio.Event) -> None:
        async with self.turn:
            if left.is_set():
                return
            if self.removed:
                await send(error_line("ContextRemoved", "the context has been removed"))
                return
            if not await self.manager.is_alive():
                await self.stop()
                await self.start()
            if not (preamble := self.preamble(variables)) or await self.run(preamble, send, asyncio.Event(), True):
                await self.run(code, send, left)

    async def run(self, code: str, send: Send, left: asyncio.Event, silent: bool = False) -> bool:
        """Relay a cell's output until it ends, and return whether the kernel has survived."""
        request = self.client.execute(code, silent=silent, allow_stdin=False, stop_on_error=False)
        first_interrupt = last_interrupt = 0.0
        begun = False
        while True:
            if begun and left.is_set() and time.monotonic() > last_interrupt + 2:
                last_interrupt = time.monotonic()
                first_interrupt = first_interrupt or last_interrupt
                stubborn = last_interrupt > first_interrupt + INTERRUPT_SECONDS
                await (self.kill() if stubborn else self.manager.interrupt_kernel())
            try:
                message = await self.client.get_iopub_msg(timeout=0.2)
            except queue.Empty:
                if await self.manager.is_alive():
                    continue
                await send(error_line("KernelDied", "the kernel has ended, perhaps for lack of memory, with its state"))
                return False
            if message["parent_header"].get("msg_id") != request:
                continue
            begun = True
            if message["content"].get("execution_state") == "idle":
                # Replies say nothing more, and would pile up.
                while await self.client.shell_channel.msg_ready():
                    await self.client.get_shell_msg()
                return True
            if line := translate(message["msg_type"], message["content"]):
                if line.get("name") == "KernelDied":
                    self.variables = {}
                await send(line)


class Contexts:
    def __init__(self) -> None:
        self.by_id: dict[str, Context] = {}
        self.defaults: dict[str, Context] = {}
        self.creating = asyncio.Lock()

    async def create(self, language: str, cwd: str, default: bool = False) -> Context:
        async with self.creating:
            if default and language in self.defaults:
                return self.defaults[language]
            if len(self.by_id) >= MAX_CONTEXTS:
                raise RefusedError(f"there are {MAX_CONTEXTS} contexts already; remove some", 429)
            if not os.path.isdir(cwd) or not os.access(cwd, os.X_OK):
                raise RefusedError(f"cwd {cwd!r} is not a folder that the user can enter")
            context = Context(normal(language), cwd)
            await context.start()
            self.by_id[context.id] = context
            if default:
                self.defaults[language] = context
            return context

    async def default(self, language: str) -> Context:
        return self.defaults.get(normal(language)) or await self.create(normal(language), DEFAULT_CWD, default=True)

    async def remove(self, context: Context) -> None:
        del self.by_id[context.id]
        self.defaults = {language: other for language, other in self.defaults.items() if other is not context}
        context.removed = True
        await context.kill()
        async with context.turn:
            await context.stop()

    async def warm_up(self) -> None:
        async def fail_on_error(line: Line) -> None:
            if line["type"] == "error":
                raise RuntimeError(line["traceback"] or line["value"])

        for language, dialect in DIALECTS.items():
            context = await self.default(language)
            if dialect.warm_up:
                await context.run(dialect.warm_up, fail_on_error, asyncio.Event(), silent=True)


def normal(language: str) -> str:
    return ALIASES.get(language.lower(), language.lower())
