"""What agentenv build does, for a task's folder."""

import asyncio
import base64
import contextlib
import logging
from pathlib import Path
from typing import Any

import httpx
from harbor.environments.base import SandboxBuildFailedError

from . import api, archives

POLL_SECONDS = 0.25


async def build(name: str, folder: Path, size: dict[str, int], force: bool, logger: logging.Logger) -> str:
    """Return the reference of the build. The whole folder is sent, and BuildKit applies its .dockerignore."""
    digest = await asyncio.to_thread(archives.digest, folder)
    dockerfile: dict[str, Any] = {"contextHash": digest, "pull": force}
    for field, file in (("content", folder / "Dockerfile"), ("ignore", folder / "Dockerfile.dockerignore")):
        if file.exists():
            dockerfile[field] = base64.b64encode(file.read_bytes() + b"\n").decode()
    job = await api.call("POST", "/v3/templates", {"name": name, **size})
    path = f"/templates/{job['templateID']}/builds/{job['buildID']}"
    try:
        with await asyncio.to_thread(archives.pack, folder, ".") as context:
            await api.upload(job["templateID"], digest, context)
        await api.call("POST", "/v2" + path, {"dockerfile": dockerfile, "force": force})
        await follow(path, logger)
    except BaseException:
        with contextlib.suppress(api.ApiError, httpx.HTTPError):  # the server's own time limit will end it
            await api.finish(api.send("POST", path + "/cancel"))
        raise
    return f"{job['names'][0]}:{job['buildID']}"


async def follow(path: str, logger: logging.Logger) -> None:
    offset = 0
    while True:
        status = await api.call("GET", f"{path}/status?limit=1000&logsOffset={offset}")
        for entry in status["logEntries"]:
            logger.debug("%s", entry["message"])
        offset += len(status["logEntries"])
        if status["logEntries"]:
            continue
        if status["status"] == "ready":
            return
        if status["status"] == "error":
            raise SandboxBuildFailedError(status["reason"]["message"])
        await asyncio.sleep(POLL_SECONDS)
