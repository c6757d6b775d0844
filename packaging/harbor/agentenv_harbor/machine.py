"""A sandbox that lives only as long as this process wants it."""

import asyncio
import contextlib
import logging
import shlex
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import IO, Any

import httpx
from e2b import AsyncSandbox, CommandExitException, NotFoundException, TimeoutException
from harbor.environments.base import ExecResult, OutputCallback
from harbor.environments.tar_transfer import extract_dir_from_file, tar_pack_succeeded
from harbor.models.task.config import NetworkMode, NetworkPolicy

from . import api

# The deadline is moved on for as long as this process lives, so even SIGKILL leaves a sandbox for no longer than this.
LEASE_SECONDS = 300
SH = ("/bin/sh", "-c")


def egress(policy: NetworkPolicy) -> dict[str, list[str]]:
    if policy.network_mode == NetworkMode.PUBLIC:
        return {}
    return {"allowOut": policy.allowed_hosts, "denyOut": ["0.0.0.0/0"]}


def is_offline(policy: NetworkPolicy) -> bool:
    return bool(policy.network_mode == NetworkMode.NO_NETWORK)


class Machine:
    sandbox: AsyncSandbox

    def __init__(self, logger: logging.Logger) -> None:
        self.logger = logger
        self.lease = uuid.uuid4().hex
        self.id: str | None = None
        self.renewing: asyncio.Task[None] | None = None

    async def start(self, template: str, policy: NetworkPolicy, metadata: dict[str, str], **more: Any) -> None:
        """Wait for as long as the host or the team is full. Call kill whether or not this succeeds."""
        request = {
            "templateID": template,
            "timeout": LEASE_SECONDS,
            "metadata": metadata | {"harbor.lease": self.lease},
            "network": egress(policy),
            "allow_internet_access": not is_offline(policy),
            **more,
        }
        while self.id is None:
            try:
                self.id = (await api.call("POST", "/v2/sandboxes", request))["sandboxID"]
            except api.ApiError as refusal:
                if refusal.status != 429:
                    raise
                self.logger.debug("Waiting for room: %s", refusal)
        self.renewing = asyncio.create_task(self.renew())
        self.sandbox = await AsyncSandbox.connect(self.id, LEASE_SECONDS, request_timeout=api.REQUEST_SECONDS)

    async def renew(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 5)
            try:
                await api.call("POST", f"/sandboxes/{self.id}/timeout", {"timeout": LEASE_SECONDS})
            except (api.ApiError, httpx.HTTPError) as error:
                self.logger.warning("The deadline of sandbox %s was not moved: %s", self.id, error)

    async def kill(self) -> None:
        """Go by the metadata: a create that was interrupted or repeated may have left one with another ID."""

        async def kill_all() -> None:
            for found in await api.call("GET", f"/v2/sandboxes?metadata=harbor.lease%3D{self.lease}"):
                with contextlib.suppress(api.ApiError):  # it has just ended
                    await api.call("DELETE", f"/sandboxes/{found['sandboxID']}")

        if self.renewing:
            self.renewing.cancel()
        await api.finish(kill_all())

    async def keep(self) -> None:
        """Pause it, after which it has no deadline."""
        if self.renewing:
            self.renewing.cancel()
        await api.finish(api.call("POST", f"/sandboxes/{self.id}/pause"))
        self.logger.info("The trial's sandbox is paused; agentenv resume %s starts it again", self.id)

    async def set_network(self, policy: NetworkPolicy) -> None:
        rules = {**egress(policy), "allow_internet_access": not is_offline(policy)}
        await api.call("PUT", f"/sandboxes/{self.id}/network", rules)

    async def run(
        self,
        command: str,
        shell: Sequence[str] = SH,
        user: str | None = "root",
        cwd: str | None = "/",
        env: dict[str, str] | None = None,
        timeout: int | None = None,
        on_output: OutputCallback | None = None,
    ) -> ExecResult:
        stdout: list[str] = []
        stderr: list[str] = []

        async def on_stdout(text: str) -> None:
            stdout.append(text)
            if on_output:
                await on_output(text, "stdout")

        async def on_stderr(text: str) -> None:
            stderr.append(text)
            if on_output:
                await on_output(text, "stderr")

        began = time.monotonic()
        listeners: dict[str, Any] = {"on_stdout": on_stdout, "on_stderr": on_stderr, "retain_output": False}
        handle = await self.sandbox.commands.run(
            command, background=True, shell=shell, user=user, cwd=cwd, envs=env, timeout=timeout or 0, **listeners
        )
        while True:
            try:
                await handle.wait()
                code = 0
            except CommandExitException as end:
                code = end.exit_code
            except Exception as error:  # the SDK has no one class for a stream that has broken
                code = -1
                if not timeout or time.monotonic() - began < timeout:
                    handle = await self.reconnect(handle.pid, error, listeners)
                    continue
            if code and timeout and time.monotonic() - began >= timeout:
                raise RuntimeError(f"Command timed out after {timeout} seconds")
            return ExecResult(stdout="".join(stdout), stderr="".join(stderr), return_code=code)

    async def reconnect(self, pid: int, cause: Exception, listeners: dict[str, Any]) -> Any:
        """A command outlives a restart of the server."""
        await asyncio.sleep(1)
        await api.call("GET", f"/sandboxes/{self.id}")  # which waits for the server, and says why a sandbox is gone
        self.logger.warning("The connection to a command broke, and some of its output may be lost: %s", cause)
        try:
            return await self.sandbox.commands.connect(pid, timeout=0, **listeners)
        except (NotFoundException, TimeoutException):
            raise RuntimeError(f"A command ended while its connection was broken: {cause}") from cause

    async def check(self, script: str, **options: Any) -> str:
        """Run a script that must succeed, and return its output."""
        done = await self.run(script, **options)
        if done.return_code:
            output = f"{done.stdout}{done.stderr}"[-4000:]
            raise RuntimeError(f"{script[:200]} has exited with {done.return_code}:\n{output}")
        return done.stdout or ""

    def scratch(self) -> str:
        """Return a path at which the task has nothing, and which is not on a small tmpfs."""
        return f"/.harbor-{uuid.uuid4().hex}"

    async def feed(self, command: str, content: IO[bytes]) -> None:
        """Run a command with a file as its input."""
        path = self.scratch()
        await self.sandbox.files.write(path, content, user="root", request_timeout=api.REQUEST_SECONDS)
        await self.check(f"exec <{path} && rm {path} && {command}")

    async def read(self, path: str, target: Path) -> None:
        async with await self.sandbox.files.read(path, "stream", user="root") as chunks:
            with target.open("wb") as file:
                async for chunk in chunks:
                    file.write(chunk)

    @contextlib.asynccontextmanager
    async def scratch_file(self) -> AsyncIterator[str]:
        path = self.scratch()
        try:
            yield path
        finally:
            await self.run(f"rm -rf {shlex.quote(path)}")

    async def unpack(self, command: str, target: Path) -> None:
        """Extract the tar that a command prints."""
        async with self.scratch_file() as path:
            done = await self.run(f"{command} >{path}")
            if not tar_pack_succeeded(done.return_code, stderr=done.stderr, logger=self.logger):
                raise RuntimeError(f"{command} has exited with {done.return_code}: {done.stderr}")
            with tempfile.TemporaryDirectory() as folder:
                await self.read(path, Path(folder, "tar"))
                await asyncio.to_thread(extract_dir_from_file, Path(folder, "tar"), target)
