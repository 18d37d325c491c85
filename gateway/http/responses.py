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


class WholeResponse(Response):
    async def send_to(self, send: Send) -> None:
        """Send the response from inside `WhileConnected`."""
        await send(
            {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        )
        await send({"type": "http.response.body", "body": self.body})


class JsonResponse(WholeResponse):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


def as_request_error(error: Exception) -> RequestError:
    """Return the error to tell the client. An unexpected one is logged, and becomes a 500."""
    if isinstance(error, RequestError):
        return error
    log.error("A request failed unexpectedly", exc_info=error)
    return GenerationError(f"internal error: {type(error).__name__}")


class WhileConnected(Response):
    """A response that `respond` sends, and that is cancelled as soon as the client disconnects."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with anyio.CancelScope() as responding:

            async def cancel_on_disconnect() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                responding.cancel()

            watcher = asyncio.create_task(cancel_on_disconnect())
            try:
                await self._respond(send)
            finally:
                watcher.cancel()
