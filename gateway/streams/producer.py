"""Feeds a resumable stream, for the first time or again after a restart."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing
from dataclasses import replace
from typing import Any

from starlette.requests import Request

from backends.contract.errors import (
    CancelledRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from backends.contract.output import Delta
from backends.contract.request import Chat
from gateway.dialects.dialect import Dialects
from gateway.dialects.reply import Reply
from gateway.dialects.writing import written_events
from gateway.http.responses import as_request_error
from gateway.serving.service import Service
from gateway.streams.registry import StreamRegistry
from gateway.streams.stream import Stream


class NotResumableError(RequestError):
    status, kind = 500, "server_error"

    def __init__(self, cause: str) -> None:
        message = f"the stream was interrupted and cannot be continued: {cause}"
        super().__init__(message, code="not_resumable")


class Producer:
    """After a restart it generates from the start: exactness makes the events come out the
    same, and those that were stored are only compared."""

    def __init__(self, request: Request, stream: Stream, reply: Reply, *, again: bool) -> None:
        self._service, self._registry = Service.of(request), StreamRegistry.of(request)
        self._dialect = Dialects.of(request).at(stream.origin.route)
        self._stream, self._reply, self._again = stream, reply, again
        self._refusal = asyncio.get_running_loop().create_future()
        self._saved = again

    def start(self) -> None:
        stream, reply = self._stream, self._reply
        reply.id, reply.created = stream.origin.reply_id, stream.origin.created
        stream.call, stream.refusal, stream.trailer = reply.call, self._refusal, None
        # From now, not from the task's start: the HTTP request may end before that.
        (tracking := ExitStack()).enter_context(self._service.tracking(reply.call))
        stream.task = asyncio.create_task(self._run(tracking))
        self._registry.activate(stream)

    async def _run(self, tracking: ExitStack) -> None:
        stream, call = self._stream, self._reply.call
        with tracking:
            try:
                await self._generate()
                self._registry.finish(stream, self._dialect)
            except Exception as failure:
                error = as_request_error(failure)
                call.failure = error.code or error.kind
                if not (self._again or self._refusal.done()):
                    self._refusal.set_result(error)
                    stream.call = None
                    return self._registry.remove(stream)
                await self._fail(error)
            self._registry.rest(stream)

    async def _fail(self, error: RequestError) -> None:
        refused = not self._refusal.done()
        if refused and isinstance(error, UnavailableError | OverloadedError):
            # As a status, so that the client tries again: the model may still be loading.
            return self._refusal.set_result(error)
        if refused:
            self._refusal.set_result(None)
        await self._save()
        may_pass = refused or isinstance(error, UnavailableError | NotResumableError)
        if may_pass and not isinstance(error, CancelledRequestError):
            # Not part of the stream: a later attempt, or the next server, may continue it.
            self._stream.trailer = self._dialect.error_event(error) + self._dialect.framing.end
        else:
            self._registry.finish(self._stream, self._dialect, error)

    async def _generate(self) -> None:
        stream, reply = self._stream, self._reply
        origin, [request], framing = stream.origin, reply.requests, self._dialect.framing
        if self._again and not origin.fingerprint:
            raise NotResumableError("its backend is not exact")
        request = replace(request, fallback_seed=origin.seed)
        if isinstance(chat := request.prompts[0], Chat):
            request = replace(request, prompts=[replace(chat, pinned_ids=origin.prompt_ids)])
        generation = self._service.generate(reply.call, reply.model, [request], in_turn=True)
        async with generation as deltas, aclosing(self._noting_origin(deltas)) as noted:
            stream.backend_name = reply.call.backend_name
            self._refusal.set_result(None)
            if self._again and self._fingerprint() != origin.fingerprint:
                raise NotResumableError(f"it was made by {origin.fingerprint}")
            index, stored = 0, len(stream.events)

            def write(event: Any) -> bytes | None:
                """None for one that is stored already."""
                nonlocal index
                if (index := index + 1) > stored:
                    return framing.event(event)
                if not reply.repeats(framing.payload(stream.events[index - 1]), event):
                    raise NotResumableError("the model now answers differently")
                return None

            async with aclosing(written_events(self._service, reply, noted, write)) as events:
                async for event in events:
                    if event:
                        self._registry.append(stream, event)

    async def _noting_origin(self, deltas: AsyncIterator[Delta]) -> AsyncGenerator[Delta]:
        async for delta in deltas:
            if not self._saved:
                self._stream.origin.prompt_ids = list(delta.prompt_ids) or None
                await self._save()
            yield delta

    async def _save(self) -> None:
        if not self._saved:
            self._saved, self._stream.origin.fingerprint = True, self._fingerprint()
            await self._registry.save_origin(self._stream)

    def _fingerprint(self) -> str | None:
        backend = self._reply.call.backend
        return info.fingerprint if backend and (info := backend.info()).exact else None
