"""A task's warm parent: a snapshot of a sandbox in which the task has been built and started."""

import asyncio
import dataclasses
import functools
import hashlib
import json
import logging
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from harbor.models.task.config import NetworkPolicy

from . import api, archives, builds, compose
from .containers import MAIN, Command, Container, Service, WholeMachine
from .machine import Machine

# Raise it when a parent that an earlier version has made would not work with this one.
LAYOUT = 1
# Harbor's own Compose files give the main service this command.
KEEP_ALIVE = ["sh", "-c", "sleep infinity"]


@dataclass(frozen=True)
class Task:
    """Everything that a parent depends on."""

    label: str
    folder: Path
    # Only without a project: the image to use in place of the folder's Dockerfile.
    image: str | None
    project: compose.Project | None
    keep_cmd: bool
    # As in a create request.
    size: dict[str, int]
    env: dict[str, str]
    policy: NetworkPolicy
    # These are made, and anyone may write to them.
    log_folders: list[str]

    @functools.cached_property
    def parent(self) -> str:
        """The snapshot's name. Working it out reads the task's files."""
        fields = dataclasses.asdict(self) | {"folder": archives.digest(self.folder), "policy": self.policy.model_dump()}
        digest = hashlib.sha256(json.dumps([LAYOUT, fields], sort_keys=True, default=str).encode()).hexdigest()
        return f"{self.template}-{digest[:24]}"

    @property
    def template(self) -> str:
        return "harbor-" + re.sub(r"[^a-z0-9]+", "-", self.label.lower())[-30:].strip("-")

    def main(self, machine: Machine) -> Container:
        return Service(machine, MAIN) if self.project else WholeMachine(machine)


def with_registry(image: str) -> str:
    """A create would take a short name for a template's."""
    host, slash, _ = image.partition("/")
    return image if slash and (host == "localhost" or "." in host or ":" in host) else f"docker.io/{image}"


async def make(task: Task, force: bool, logger: logging.Logger) -> None:
    machine, metadata = Machine(logger), {"harbor.parent": task.parent}
    try:
        if task.project:
            try:
                await machine.start("shared/docker", NetworkPolicy(), metadata, **task.size)
            except api.ApiError as error:
                if error.status == 404:
                    error.add_note("A task with a Compose file needs sudo agentenv setup --docker on the server.")
                raise
            await compose.start(machine, task.project, task.folder, task.policy, force)
        else:
            source = task.image and with_registry(task.image)
            source = source or await builds.build(task.template, task.folder, task.size, force, logger)
            metadata |= {"agentenv.init": "entrypoint", "agentenv.defaults": "docker"}
            if not task.keep_cmd:
                metadata["agentenv.cmd"] = json.dumps(KEEP_ALIVE)
            await machine.start(source, task.policy, metadata, envVars=task.env, **task.size)
        folders = shlex.join(task.log_folders)
        script = f"mkdir -p {folders} && chmod 777 {folders}" if folders else "true"
        done = await task.main(machine).run(Command(script, user=0))
        if done.return_code:
            raise RuntimeError(f"The task's main service cannot run commands: {done.stdout}{done.stderr}")
        await api.call("POST", f"/sandboxes/{machine.id}/snapshots", {"name": task.parent})
    finally:
        await machine.kill()


@dataclass
class Making:
    task: asyncio.Task[None]
    waiting: int = 0


@dataclass
class Parents:
    """Lets the trials of one process share the making of a parent."""

    making: dict[str, Making] = field(default_factory=dict)
    # How often each has been made.
    versions: dict[str, int] = field(default_factory=dict)

    async def start_child(self, child: Machine, task: Task, force: bool, metadata: dict[str, str]) -> None:
        """With force, a parent from before this process is not used."""
        name = await asyncio.to_thread(lambda: task.parent)
        version = self.versions.get(name, 0)
        if version or not force:
            try:
                return await child.start(name, task.policy, metadata)
            except api.ApiError as error:
                # After a change of the host's VMM or CPU, a snapshot is a conflict.
                if error.status not in (404, 409):
                    raise
        if self.versions.get(name, 0) == version:
            await self.join(task, force, child.logger)
        await child.start(name, task.policy, metadata)

    async def join(self, task: Task, force: bool, logger: logging.Logger) -> None:
        """Wait for the parent to be made. The work ends with the last trial that waits for it."""

        async def make_once() -> None:
            try:
                await make(task, force, logger)
                self.versions[name] = self.versions.get(name, 0) + 1
            finally:
                leave()

        def leave() -> None:
            if self.making.get(name) is making:
                del self.making[name]

        name = task.parent
        if name not in self.making:
            self.making[name] = Making(asyncio.create_task(make_once()))
        making = self.making[name]
        making.waiting += 1
        try:
            await asyncio.shield(making.task)
        finally:
            making.waiting -= 1
            if not making.waiting and making.task.cancel():
                leave()
                await api.finish(asyncio.wait([making.task]))
