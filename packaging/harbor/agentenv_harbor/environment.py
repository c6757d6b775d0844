"""Harbor's interface."""

import asyncio
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any, override

from harbor.environments.base import BaseEnvironment, ExecResult, ServiceOperationsUnsupportedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import require_agent_environment_definition, should_use_prebuilt_docker_image
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkPolicy
from pydantic import Field

from . import archives, compose
from .containers import MAIN, Command, Container, Service
from .machine import Machine
from .parents import Parents, Task

PARENTS = Parents()
# These describe the machine that Compose runs on, which is not this one.
LOCAL_VARIABLES = re.compile(r"PATH|PWD|HOME|USER|DOCKER_\w+|COMPOSE_\w+|E2B_\w+")


class AgentenvOptions(EnvironmentOptions):
    keep_cmd: bool = Field(False, description="Run the image's own CMD, where Harbor would run sleep infinity.")
    compose_cpus: int = Field(2, ge=1, description="The least CPUs of a sandbox that runs Compose.")
    compose_memory_mb: int = Field(2048, ge=256, description="Memory for Docker and sidecars, beside the task's own.")
    compose_storage_mb: int = Field(20480, ge=256, description="Disk for images and sidecars, beside the task's own.")


class AgentenvEnvironment(BaseEnvironment):
    """Builds and starts each task once, and gives every trial a copy of that."""

    options_model = AgentenvOptions
    options: AgentenvOptions
    _running: tuple[Task, Machine] | None = None

    @staticmethod
    @override
    def type() -> str:
        return "agentenv"

    @classmethod
    @override
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        # Without an address, the SDK would send the key to E2B's cloud.
        if not os.environ.get("E2B_API_KEY") or not (os.environ.get("E2B_API_URL") or os.environ.get("E2B_DOMAIN")):
            raise SystemExit("Set E2B_API_KEY, and E2B_API_URL or E2B_DOMAIN. sudo agentenv env prints them.")

    @property
    @override
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            docker_compose=True,
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @classmethod
    @override
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / "docker-compose.yaml"
        return [*([own] if own.exists() else []), *self.extra_docker_compose_paths]

    @property
    @override
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    @override
    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if self.options.keep_cmd and self._uses_compose:
            raise ValueError("keep_cmd is for tasks without a Compose file; give the service main a command there")
        if self._host_mounts:
            raise ValueError("agentenv cannot mount this machine's folders in a sandbox; remove --mounts")

    def _describe(self, force_build: bool) -> Task:
        image = self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(self.environment_dir, docker_image=image, force_build=force_build):
            image = None
        wanted = (self._effective_cpus, self._effective_memory_mb, self._effective_storage_mb)
        cpus, memory, disk = (int(n or 0) for n in wanted)
        project = None
        if self._uses_compose:
            project, image = self._project(image, cpus, memory), None
            cpus = max(cpus, self.options.compose_cpus)
            memory, disk = memory + self.options.compose_memory_mb, disk + self.options.compose_storage_mb
        size = {name: n for name, n in (("cpuCount", cpus), ("memoryMB", memory), ("diskSizeMB", disk)) if n}
        return Task(
            self.environment_name,
            self.environment_dir,
            image,
            project,
            self.options.keep_cmd,
            size,
            self._startup_env(),
            self.network_policy,
            self._mount_targets(writable_only=True),
        )

    def _project(self, image: str | None, cpus: int, memory: int) -> compose.Project:
        """The files and their order are those of Harbor's own Docker environment."""

        def for_main(**settings: Any) -> str:
            return json.dumps({"services": {MAIN: {name: value for name, value in settings.items() if value}}})

        paths = [COMPOSE_PREBUILT_PATH if image else COMPOSE_BUILD_PATH, *self._compose_files]
        files = [for_main(cpus=cpus, mem_limit=memory << 20), *(path.read_text("utf-8-sig") for path in paths)]
        mentioned = re.findall(r"(?<!\$)\$\{?(\w+)", "\n".join(files))
        variables = {n: os.environ[n] for n in mentioned if n in os.environ and not LOCAL_VARIABLES.fullmatch(n)}
        variables |= {name: value for name, value in self._startup_env().items() if name != "PATH"}
        variables |= legacy_log_mount_env_vars(self._mounts, host_value="target")
        variables |= ComposeInfraEnvVars(
            main_image_name="task-main",
            context_dir=compose.CONTEXT,
            prebuilt_image_name=image,
            cpus=cpus or self.options.compose_cpus,
            memory=f"{memory or self.options.compose_memory_mb}M",
        ).to_env_dict()
        literal = {name: value.replace("$", "$$") for name, value in self._startup_env().items()}
        return compose.Project([*files, for_main(environment=literal)], variables)

    @override
    async def start(self, force_build: bool) -> None:
        self.preflight()
        task, machine = self._running = self._describe(force_build), Machine(self.logger)
        try:
            metadata = {"harbor.task": self.environment_name, "harbor.trial": self.session_id}
            await PARENTS.start_child(machine, task, force_build, metadata)
            await self._upload_environment_dir_after_start()
        except BaseException:
            await self.stop(delete=True)
            raise

    @override
    async def stop(self, delete: bool) -> None:
        """A sandbox that is not to be deleted is paused."""
        if not self._running:
            return
        (_, machine), self._running = self._running, None
        await (machine.kill() if delete or not machine.id else machine.keep())

    @property
    def _started(self) -> tuple[Task, Machine]:
        if not self._running:
            raise RuntimeError("The environment is not running")
        return self._running

    @property
    def _main(self) -> Container:
        task, machine = self._started
        return task.main(machine)

    def _service(self, name: str) -> Service:
        task, machine = self._started
        if not task.project:
            raise ServiceOperationsUnsupportedError(f"The task has no Compose file, and so no service {name!r}")
        return Service(machine, name)

    def _container(self, service: str | None) -> Container:
        return self._main if service in (None, MAIN) else self._service(str(service))

    @override
    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self._started[1].set_network(network_policy)

    @override
    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, env, user = cwd or self.task_env_config.workdir, self._merge_env(env), self._resolve_user(user)
        return await self._main.run(Command(command, cwd, env, user, timeout_sec, self._output_callback()))

    @override
    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if service is None or service == MAIN:
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._service(service).run(Command(command, cwd, env, user, timeout_sec, self._output_callback()))

    # Harbor's own versions of these give up after ten seconds, and then guess from the name.

    @override
    async def service_is_dir(self, path: str, *, service: str | None = None, user: str | int | None = None) -> bool:
        done = await self.service_exec(f"test -d {shlex.quote(path)}", service=service, user=user)
        return done.return_code == 0

    @override
    async def is_dir(self, path: str, user: str | int | None = None) -> bool:
        return await self.service_is_dir(path, user=user)

    @override
    async def is_file(self, path: str, user: str | int | None = None) -> bool:
        return (await self.exec(f"test -f {shlex.quote(path)}", user=user)).return_code == 0

    @override
    async def stop_service(self, service: str) -> None:
        await self._service(service).stop()

    @override
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with await asyncio.to_thread(archives.pack, Path(source_path), target_path) as tar:
            await self._main.extract(tar)

    @override
    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        # The tar has no entry for the folder itself, so that one which exists keeps its owner and mode.
        if any(Path(source_dir).iterdir()):
            await self.upload_file(source_dir, target_dir)
        else:
            await self._main.run(Command(f"mkdir -p {shlex.quote(target_dir)}", user=0))

    @override
    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    @override
    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    @override
    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._container(service).download_file(source_path, Path(target_path))

    @override
    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._container(service).download_dir(source_dir, Path(target_dir))
