"""The routes of agentenv that E2B's SDK does not have."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from typing import IO, Any

import httpx
from e2b import ConnectionConfig
from tenacity import retry, retry_if_exception, stop_after_delay, wait_random_exponential

# A server that is restarting is waited for this long.
OUTAGE_SECONDS = 60
# Harbor's own time limits end a trial long before this.
REQUEST_SECONDS = 7200


class ApiError(RuntimeError):
    def __init__(self, response: httpx.Response) -> None:
        is_json = response.headers.get("Content-Type", "").startswith("application/json")
        super().__init__(f"agentenv: {response.json()['message'] if is_json else response.reason_phrase}")
        self.status = response.status_code


def may_pass(error: BaseException) -> bool:
    return isinstance(error, httpx.TransportError) or (isinstance(error, ApiError) and error.status in (429, 502, 503))


patiently = retry(
    retry=retry_if_exception(may_pass),
    stop=stop_after_delay(OUTAGE_SECONDS),
    wait=wait_random_exponential(max=5),
    reraise=True,
)


async def send(method: str, path: str, **request: Any) -> Any:
    config = ConnectionConfig()
    headers = {"X-API-Key": config.api_key or ""}
    async with httpx.AsyncClient(base_url=config.api_url, headers=headers, timeout=REQUEST_SECONDS, verify=TLS) as http:
        response = await http.request(method, path, **request)
    if response.is_error:
        raise ApiError(response)
    return response.json() if response.content else None


# Loading the system's certificates is slow, so it is done once.
TLS = httpx.create_ssl_context()


@patiently
async def call(method: str, path: str, body: Any = None) -> Any:
    return await send(method, path, json=body)


@patiently
async def upload(template: str, digest: str, archive: IO[bytes]) -> None:
    async def chunks() -> AsyncIterator[bytes]:
        archive.seek(0)
        while chunk := archive.read(1 << 20):
            yield chunk

    link = await send("GET", f"/templates/{template}/files/{digest}")
    if not link["present"]:
        # The link's host is only the server's guess at how it is reached.
        path = "/uploads/" + link["url"].partition("/uploads/")[2]
        await send("PUT", path, content=chunks(), headers={"Content-Length": str(archive.seek(0, 2))})


async def finish[T](work: Coroutine[Any, Any, T]) -> T:
    """Run work to its end, and only then pass on a cancellation."""
    task, cancelled = asyncio.ensure_future(work), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        raise asyncio.CancelledError from task.exception()
    return task.result()
