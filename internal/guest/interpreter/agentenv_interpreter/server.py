"""The routes that the SDKs call."""

import asyncio
import json
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

from .contexts import DEFAULT_CWD, Context, Contexts, RefusedError, sandbox_variables

PORT = 49999
# A write is also how a client that a pause or a fork has cut off is noticed.
KEEPALIVE_SECONDS = 5

contexts = Contexts()


class Handler(RequestHandler):
    def field(self, name: str, kind: type) -> Any:
        try:
            value = json.loads(self.request.body or b"{}").get(name)
        except (ValueError, AttributeError):
            raise RefusedError("the body must be a JSON object") from None
        if value is not None and not isinstance(value, kind):
            raise RefusedError(f"{name} must be a {kind.__name__}")
        return value

    def find(self, name: str) -> Context:
        if context := contexts.by_id.get(name):
            return context
        raise RefusedError(f"Context {name} not found", 404)

    def answer(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(json.dumps(value))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        error = kwargs["exc_info"][1]
        self.finish(error.text if isinstance(error, RefusedError) else str(error))


class Health(Handler):
    def get(self) -> None:
        self.answer("OK")


class AllContexts(Handler):
    def get(self) -> None:
        self.answer([context.describe() for context in contexts.by_id.values()])

    async def post(self) -> None:
        context = await contexts.create(self.field("language", str) or "python", self.field("cwd", str) or DEFAULT_CWD)
        self.answer(context.describe())


class OneContext(Handler):
    async def post(self, name: str, restart: str | None) -> None:
        if not restart:
            raise HTTPError(405)
        await self.find(name).restart()

    async def delete(self, name: str, restart: str | None) -> None:
        if restart:
            raise HTTPError(405)
        await contexts.remove(self.find(name))


class Execute(Handler):
    def initialize(self) -> None:
        self.left = asyncio.Event()

    def on_connection_close(self) -> None:
        self.left.set()

    async def send(self, line: dict[str, Any]) -> None:
        if not self.left.is_set():
            self.write(json.dumps(line) + "\n")
            try:
                await self.flush()
            except StreamClosedError:
                self.left.set()

    async def keep_alive(self) -> None:
        while True:
            await self.send({"type": "keepalive"})
            await asyncio.sleep(KEEPALIVE_SECONDS)

    async def post(self) -> None:
        code, name, language = self.field("code", str), self.field("context_id", str), self.field("language", str)
        asked = self.field("env_vars", dict) or {}
        if code is None or (name and language):
            raise RefusedError("give code, and at most one of context_id and language")
        if not all(k and isinstance(v, str) and "=" not in k and "\0" not in k + v for k, v in asked.items()):
            raise RefusedError("env_vars must map names without '=' to strings, all without NUL")
        context = self.find(name) if name else await contexts.default(language or "python")
        if asked and not context.dialect:
            raise RefusedError(f"env_vars cannot be set in a kernel for {context.language}")
        variables = await sandbox_variables() | asked
        self.set_header("Content-Type", "application/x-ndjson")
        beating = asyncio.create_task(self.keep_alive())
        try:
            await context.execute(code, variables, self.send, self.left)
        finally:
            beating.cancel()
        await self.send({"type": "end_of_execution"})


async def main() -> None:
    await contexts.warm_up()
    routes: Any = [
        ("/health", Health),
        ("/execute", Execute),
        ("/contexts", AllContexts),
        ("/contexts/([^/]+)(/restart)?", OneContext),
    ]
    Application(routes, log_function=lambda _: None).listen(PORT, "0.0.0.0")
    await asyncio.Event().wait()


asyncio.run(main())
