"""Feeds a resumable stream, for the first time or again after a restart."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, aclosing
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
from gateway.serving.service import Service
from gateway.serving.transcript import CannotContinueError, Transcript
from gateway.streams.registry import StreamRegistry
from gateway.streams.stream import NotResumableError, Stream


class Producer:
    """After a restart the stored tokens are computed like a prompt. Exactness makes their events
    come out the same, and those that were stored are only compared."""

    def __init__(self, request: Request, stream: Stream, reply: Reply, *, again: bool) -> None:
        self._service, self._registry = Service.of(request), StreamRegistry.of(request)
        self._dialect = Dialects.of(request).at(stream.origin.route)
        self._stream, self._reply, self._again = stream, reply, again
        self._refusal = asyncio.get_running_loop().create_future()
        self._saved = again
        self._transcripts = [
            Transcript(resolution, partial(self._note_tokens, number))
            for number, resolution in enumerate(stream.origin.resolutions)
        ]
        # As in `Stream.tokens`. They are stored with the next event.
        self._new_tokens: list[int] = []
        self._events_made = 0

    def start(self, after: asyncio.Task[None] | None = None) -> None:
        """Generates once `after` has ended, and so has given back its key's place."""
        stream, reply = self._stream, self._reply
        reply.id, reply.created = stream.origin.reply_id, stream.origin.created
        reply.transcripts = self._transcripts
        stream.call, stream.refusal, stream.trailer = reply.call, self._refusal, None
        stream.ping_event = self._ping_event
        # From now, not from the task's start: the HTTP request may end before that.
        (tracking := ExitStack()).enter_context(self._service.tracking(reply.call))
        stream.task = asyncio.create_task(self._run(tracking, after))
        self._registry.activate(stream)

    @property
    def _is_level(self) -> bool:
        """Whether the reply has made just the events that the stream has."""
        return self._events_made == len(self._stream.events)

    def _ping_event(self) -> Any:
        return self._reply.ping_event() if self._is_level and self._reply.awaits_delta else None

    def _note_tokens(self, request: int, choice: int, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._new_tokens += request, choice, token

    async def _run(self, tracking: ExitStack, after: asyncio.Task[None] | None) -> None:
        stream, call = self._stream, self._reply.call
        with tracking:
            try:
                if after:
                    await asyncio.wait([after])
                await self._generate()
                self._registry.finish(stream, self._dialect)
            except Exception as failure:
                self._reply.awaits_delta = False
                error = as_request_error(failure)
                if self._again and isinstance(error, CannotContinueError):
                    error = NotResumableError(str(error))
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
        if not self._saved:
            await self._save_origin()
        event = self._failure_event(error)
        may_pass = refused or isinstance(error, UnavailableError | NotResumableError)
        if may_pass and not isinstance(error, CancelledRequestError):
            # Not part of the stream: a later attempt, or the next server, may continue it.
            self._stream.trailer = event + self._dialect.framing.end
        else:
            self._registry.finish(self._stream, self._dialect, event)

    def _failure_event(self, error: RequestError) -> bytes:
        if self._is_level and (own := self._reply.failure_event(error)) is not None:
            return self._dialect.framing.event(own)
        return self._dialect.error_event(error, len(self._stream.events))

    async def _generate(self) -> None:
        stream, reply = self._stream, self._reply
        if self._again:
            await self._restore()
        async with reply.generation(self._service) as deltas:
            stream.backend_name = reply.call.backend_name
            self._refusal.set_result(None)
            self._check_partial_identity()
            await self._append_events(deltas)

    async def _restore(self) -> None:
        origin = self._stream.origin
        if len(origin.resolutions) != len(self._reply.requests):
            raise NotResumableError("its request is now read differently")
        if not (origin.partial_identity or all(each.identity for each in origin.resolutions)):
            raise NotResumableError("its backend is not exact")

        def restore() -> None:
            numbers = iter(self._stream.tokens)
            for request, choice, token in zip(numbers, numbers, numbers, strict=True):
                self._transcripts[request].restore(choice, token)

        await self._service.write(self._reply.call, restore, is_heavy=True)

    def _check_partial_identity(self) -> None:
        """It vouches for no token, so all are generated again, and every event is compared."""
        then, backend = self._stream.origin.partial_identity, self._reply.call.backend
        if then is None or backend is None:
            return
        fingerprint, _, weights = in_present_form(then).partition("@")
        now = backend.info()
        has_other_weights = weights and now.weights_digest not in (None, weights)
        if not now.exact or now.fingerprint != fingerprint or has_other_weights:
            raise NotResumableError(f"it was made by {then}")

    async def _append_events(self, deltas: AsyncIterator[Delta]) -> None:
        stream, reply, framing = self._stream, self._reply, self._dialect.framing
        stored = len(stream.events)

        def write(payload: Any) -> bytes | None:
            """None for one that is stored already."""
            event, index = framing.event(payload), self._events_made
            self._events_made += 1
            if index >= stored:
                return event
            if not reply.repeats(framing.payload(stream.events[index]), framing.payload(event)):
                raise NotResumableError("the model now answers differently")
            return None

        async with aclosing(written_events(self._service, reply, deltas, write)) as events:
            async for event in events:
                if event:
                    await self._save_origin()
                    self._registry.append(stream, event, self._new_tokens)
                    self._new_tokens = []
        if self._events_made < stored:
            raise NotResumableError("the model now answers differently")

    async def _save_origin(self) -> None:
        """Commits what has been settled, before any event that depends on it."""
        origin = self._stream.origin
        resolutions = [each.resolution for each in self._transcripts]
        if not self._saved or resolutions != origin.resolutions:
            self._saved = True
            origin.resolutions, origin.partial_identity = resolutions, None
            await self._registry.save_origin(self._stream)
