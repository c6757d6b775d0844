"""Where a trial's commands run: in the sandbox itself, or in a container of its Docker."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from harbor.environments.base import ExecResult, OutputCallback

from .machine import Machine

MAIN = "main"
# In a sandbox with Docker, this has a file for each service, with the ID of its container.
CONTAINER_IDS = "/harbor/containers"


@dataclass
class Command:
    """None stands for what the image has."""

    text: str
    cwd: str | None = None
    env: dict[str, str] | None = None
    user: str | int | None = None
    timeout: int | None = None
    on_output: OutputCallback | None = None


class Container(Protocol):
    async def run(self, command: Command) -> ExecResult: ...
    async def extract(self, tar: IO[bytes]) -> None: ...
    async def download_file(self, source: str, target: Path) -> None: ...
    async def download_dir(self, source: str, target: Path) -> None: ...


@dataclass
class WholeMachine:
    machine: Machine

    async def run(self, command: Command) -> ExecResult:
        user = None if command.user is None else str(command.user)
        # As under docker exec, it is not a login shell.
        return await self.machine.run(
            command.text, ("bash", "-c"), user, command.cwd, command.env, command.timeout, command.on_output
        )

    async def extract(self, tar: IO[bytes]) -> None:
        await self.machine.feed("tar -xf -", tar)

    async def download_file(self, source: str, target: Path) -> None:
        await self.machine.read(source, target)

    async def download_dir(self, source: str, target: Path) -> None:
        await self.machine.unpack(f"tar -cf - -C {shlex.quote(source)} .", target)


@dataclass
class Service:
    """It calls docker itself, since each call of docker compose would first read the whole project."""

    machine: Machine
    name: str

    @property
    def id(self) -> str:
        """A word for the shell."""
        return f'"$(cat {shlex.quote(f"{CONTAINER_IDS}/{self.name}")})"'

    async def run(self, command: Command) -> ExecResult:
        options = [f"--env={name}={value}" for name, value in (command.env or {}).items()]
        options += [f"--workdir={command.cwd}"] if command.cwd else []
        options += [] if command.user is None else [f"--user={command.user}"]
        # Harbor expects bash only in the main service.
        script = f'exec docker exec {shlex.join(options)} {self.id} {"bash" if self.name == MAIN else "sh"} -c "$0"'
        shell = ("/bin/sh", "-c", script)
        return await self.machine.run(command.text, shell, timeout=command.timeout, on_output=command.on_output)

    async def extract(self, tar: IO[bytes]) -> None:
        await self.machine.feed(f"docker cp - {self.id}:/", tar)

    async def download_file(self, source: str, target: Path) -> None:
        async with self.machine.scratch_file() as path:
            await self.machine.check(f"docker cp --follow-link {self.id}:{shlex.quote(source)} {path}")
            await self.machine.read(path, target)

    async def download_dir(self, source: str, target: Path) -> None:
        await self.machine.unpack(f"docker cp {self.id}:{shlex.quote(source + '/.')} -", target)

    async def stop(self) -> None:
        await self.machine.check(f"docker stop {self.id}")
