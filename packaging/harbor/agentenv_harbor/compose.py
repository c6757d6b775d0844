"""Starts a task's Compose project in a sandbox of the template docker."""

import asyncio
import json
import shlex
import time
from dataclasses import dataclass
from pathlib import Path

from harbor.environments.base import OutputStream, SandboxBuildFailedError
from harbor.models.task.config import NetworkPolicy

from . import api, archives
from .containers import CONTAINER_IDS
from .machine import Machine

CONTEXT = "/harbor/environment"
OVERLAYS = "/harbor/overlays"
# A service without a health check may still be starting, and every trial would have to do the rest of that.
# This waits up to a minute for a second in which the CPUs work for less than a tenth of it.
AWAIT_IDLE = """busy() { read -r _ user nice system _ </proc/stat; now=$((user + nice + system)); }
busy; for _ in $(seq 60); do before=$now; sleep 1; busy; [ $((now - before)) -ge 10 ] || break; done"""


@dataclass(frozen=True)
class Project:
    # The text of each Compose file. Later ones override earlier ones.
    files: list[str]
    # What the files can refer to.
    variables: dict[str, str]


async def start(machine: Machine, project: Project, folder: Path, policy: NetworkPolicy, force: bool) -> None:
    """Build with an open network, as Docker does, and start the services under the policy."""

    async def log(text: str, _: OutputStream) -> None:
        machine.logger.debug("%s", text.rstrip())

    async def add(text: str) -> None:
        files.append(f"{OVERLAYS}/{len(files)}.yaml")
        await machine.sandbox.files.write(files[-1], text, user="root")

    async def compose(arguments: str, quietly: bool = False) -> str:
        options = ["--project-name=task", f"--project-directory={CONTEXT}", *(f"--file={file}" for file in files)]
        env = project.variables | {"EXPERIMENTAL_BUILDKIT_SOURCE_POLICY": f"{OVERLAYS}/policy.json"}
        shell = ("/bin/sh", "-c", f'compose() {{ docker compose {shlex.join(options)} "$@"; }}; eval "$0"')
        return await machine.check(arguments, shell=shell, cwd=CONTEXT, env=env, on_output=None if quietly else log)

    await machine.check(f"mkdir -p {CONTEXT} {CONTAINER_IDS}")
    if folder.is_dir():
        with await asyncio.to_thread(archives.pack, folder, CONTEXT) as context:
            await machine.feed("tar -xf -", context)
    files: list[str] = []
    for text in project.files:
        await add(text)
    services = json.loads(await compose("compose config --format json", quietly=True))["services"]
    built = {service.get("image", f"task-{name}") for name, service in services.items() if "build" in service}
    pulled = {name: it["image"] for name, it in services.items() if "build" not in it and it["image"] not in built}

    # Images come from the host's cache, which has the logins and serves every task.
    mirror = await api.call("PUT", f"/sandboxes/{machine.id}/mirror", {"images": [*pulled.values()], "pull": force})
    await machine.sandbox.files.write(f"{OVERLAYS}/policy.json", json.dumps(mirror["sourcePolicy"]), user="root")
    images = {name: {"image": mirror["images"][image], "pull_policy": "never"} for name, image in pulled.items()}
    await add(json.dumps({"services": images}))
    try:
        for image in {service["image"] for service in images.values()}:
            await machine.check(f"docker pull --quiet {shlex.quote(image)}")
        await compose("compose --progress plain build")
    except RuntimeError as error:
        raise SandboxBuildFailedError(str(error)) from error
    await api.call("DELETE", f"/sandboxes/{machine.id}/mirror")

    await machine.set_network(policy)
    began = time.monotonic()
    await compose("compose up --detach --wait --no-build || { compose logs --tail 20; false; }")
    machine.logger.debug("compose up took %.1f s", time.monotonic() - began)
    await machine.check(AWAIT_IDLE)
    listing = """docker ps --all --format '{{.Label "com.docker.compose.service"}} {{.ID}}'"""
    await machine.check(f'{listing} | while read -r name id; do echo "$id" >"{CONTAINER_IDS}/$name"; done')
