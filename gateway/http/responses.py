"""JSON replies, and replies that stop when their client leaves."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backends.contract.errors import GenerationError, RequestError

log = logging.getLogger("tidemill.http")


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("A request failed unexpectedly", exc_info=error)
    return GenerationError(f"internal error: {type(error).__name__}")


class WhileConnected(Response):
    """Runs `respond`, and cancels it as soon as the client disconnects."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with anyio.CancelScope() as work:

            async def watch() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                work.cancel()

            watcher = asyncio.create_task(watch())
            try:
                await self._respond(scope, receive, send)
            finally:
                watcher.cancel()
