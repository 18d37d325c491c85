"""Feeds a resumable stream, for the first time or again after a restart."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.requests import Request

from backends.contract.errors import (
    CancelledRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from backends.contract.fingerprint import in_present_form
from backends.contract.output import Delta
from gateway.dialects.dialect import Dialects
from gateway.dialects.reply import Reply
from gateway.dialects.writing import written_events
from gateway.http.responses import as_request_error
from gateway.serving.progress import generated_ids
from gateway.serving.service import Service
from gateway.streams.registry import StreamRegistry
from gateway.streams.stream import Stream


class NotResumableError(RequestError):
    status, kind = 500, "server_error"

    def __init__(self, cause: str) -> None:
        message = f"the stream was interrupted and cannot be continued: {cause}"
        super().__init__(message, code="not_resumable")


class Producer:
    """After a restart the stored tokens are computed like a prompt. Exactness makes their events
    come out the same, and those that were stored are only compared."""

    def __init__(self, request: Request, stream: Stream, reply: Reply, *, again: bool) -> None:
        self._service, self._registry = Service.of(request), StreamRegistry.of(request)
        self._dialect = Dialects.of(request).at(stream.origin.route)
        self._stream, self._reply, self._again = stream, reply, again
        self._refusal = asyncio.get_running_loop().create_future()
        self._saved = again
        self._new_tokens: list[int] = []

    def start(self, after: asyncio.Task[None] | None = None) -> None:
        """Generates once `after` has ended, and so has given back its key's place."""
        stream, reply = self._stream, self._reply
        reply.id, reply.created = stream.origin.reply_id, stream.origin.created
        stream.call, stream.refusal, stream.trailer = reply.call, self._refusal, None
        # From now, not from the task's start: the HTTP request may end before that.
        (tracking := ExitStack()).enter_context(self._service.tracking(reply.call))
        stream.task = asyncio.create_task(self._run(tracking, after))
        self._registry.activate(stream)

    async def _run(self, tracking: ExitStack, after: asyncio.Task[None] | None) -> None:
        stream, call = self._stream, self._reply.call
        with tracking:
            try:
                if after:
                    await asyncio.wait([after])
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
        if self._again and not origin.identity:
            raise NotResumableError("its backend is not exact")
        request = replace(request, fallback_seed=origin.seed)
        if self._again:
            read = partial(stream.tokens_by_choice, request.choices)
            known = await self._service.write(reply.call, read, is_heavy=True)
            request = request.resumed(origin.prompt_ids, known)
        generation = self._service.generate(reply.call, reply.model, [request], in_turn=True)
        async with generation as deltas, aclosing(self._noting_origin(deltas)) as noted:
            stream.backend_name = reply.call.backend_name
            self._refusal.set_result(None)
            if self._again and not self._has_same_maker():
                raise NotResumableError(f"it was made by {origin.identity}")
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
                        self._registry.append(stream, event, self._new_tokens)
                        self._new_tokens = []

    async def _noting_origin(self, deltas: AsyncIterator[Delta]) -> AsyncGenerator[Delta]:
        stored = len(self._stream.tokens) // 2
        async for delta in deltas:
            for token in generated_ids(delta):
                stored -= 1
                self._new_tokens += (delta.index, token) if stored < 0 else ()
            if not self._saved:
                self._stream.origin.prompt_ids = list(delta.prompt_ids) or None
                await self._save()
            yield delta

    async def _save(self) -> None:
        if not self._saved:
            self._saved, self._stream.origin.identity = True, self._identity()
            await self._registry.save_origin(self._stream)

    def _identity(self) -> str | None:
        backend = self._reply.call.backend
        return backend.info().exact_identity if backend else None

    def _has_same_maker(self) -> bool:
        """Where only a fingerprint was stored, so were no tokens: all is generated and compared."""
        now, then = self._identity() or "", self._stream.origin.identity or ""
        return in_present_form(then) in (now, now.partition("@")[0])
