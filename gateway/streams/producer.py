"""Feeds a resumable stream, for the first time or again after a restart."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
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
from gateway.dialects.dialect import Dialects
from gateway.dialects.parsing import ParsedRequest
from gateway.http.responses import as_request_error
from gateway.pipeline.writer import ReplyWriter
from gateway.serving.admission import admit
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service
from gateway.serving.transcript import CannotContinueError, Transcript
from gateway.streams.registry import StreamRegistry
from gateway.streams.stream import NotResumableError, Stream


class Producer:
    """The task that generates a stream's events, whether or not anyone is reading them.

    After a restart the stored tokens are computed like a prompt. Exactness makes their events
    come out the same, and those that were stored are only compared.
    """

    def __init__(
        self, request: Request, stream: Stream, parsed: ParsedRequest, *, is_restart: bool
    ) -> None:
        dialects = Dialects.of(request)
        route = stream.origin.route
        self._service = Service.of(request)
        self._state = RequestState.of(request.scope)
        self._registry = StreamRegistry.of(request)
        self._dialect = dialects.at(route)
        self._stream = stream
        self._job = parsed.job
        self._encoder = parsed.encoder
        self._writer = ReplyWriter(self._service, self._state, dialects.endpoints[route], parsed)
        self._is_restart = is_restart
        self._has_saved_origin = is_restart
        self._refusal = asyncio.get_running_loop().create_future()
        self._transcripts = [
            Transcript(resolution, partial(self._note_tokens, number))
            for number, resolution in enumerate(stream.origin.resolutions)
        ]
        # As in `Stream.tokens`. They are stored with the next event.
        self._new_tokens: list[int] = []
        self._events_stored_before = len(stream.events)
        self._events_made = 0

    def start(self, after: asyncio.Task[None] | None = None) -> None:
        """Start the task. It first waits for `after`, which counts against the same client."""
        stream = self._stream
        self._encoder.make_resumable(stream.origin.reply_id, stream.origin.created)
        stream.producing = self._state
        stream.refusal = self._refusal
        stream.trailer = None
        stream.ping_event = self._ping_event
        # From now, not from the task's start: the HTTP request may end before that.
        tracking = ExitStack()
        tracking.enter_context(self._service.tracking(self._state))
        stream.task = asyncio.create_task(self._run(tracking, after))
        self._registry.activate(stream)

    @property
    def _has_caught_up(self) -> bool:
        """Whether the encoder has made just the events that the stream has."""
        return self._events_made == len(self._stream.events)

    def _ping_event(self) -> Any:
        return self._writer.ping_event() if self._has_caught_up else None

    def _note_tokens(self, request_number: int, choice: int, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._new_tokens += [request_number, choice, token]

    async def _run(self, tracking: ExitStack, after: asyncio.Task[None] | None) -> None:
        stream = self._stream
        with tracking:
            try:
                if after:
                    await asyncio.wait([after])
                await self._generate()
                self._registry.finish(stream, self._dialect)
            except Exception as failure:
                error = as_request_error(failure)
                if self._is_restart and isinstance(error, CannotContinueError):
                    error = NotResumableError(str(error))
                self._state.note_failure(error)
                if not self._is_restart and not self._refusal.done():
                    # A new request that is refused leaves no stream behind.
                    self._refusal.set_result(error)
                    stream.producing = None
                    self._registry.remove(stream)
                    return
                await self._fail(error)
            self._registry.rest(stream)

    async def _generate(self) -> None:
        if self._is_restart:
            await self._restore_transcripts()
        async with admit(self._service, self._state, self._job, self._transcripts) as deltas:
            self._stream.backend_name = self._state.backend_name
            self._refusal.set_result(None)
            self._check_partial_identity()
            await self._writer.stream(deltas, self._frame, self._append)
            if self._events_made < self._events_stored_before:
                raise NotResumableError("the model now answers differently")

    def _frame(self, payload: Any) -> bytes:
        """Return the bytes of a new event. One that is stored already is only compared."""
        framing = self._dialect.framing
        event = framing.event(payload)
        index = self._events_made
        self._events_made += 1
        if index >= self._events_stored_before:
            return event
        stored = self._stream.events[index]
        if not self._encoder.is_same_event(framing.payload(stored), framing.payload(event)):
            raise NotResumableError("the model now answers differently")
        return b""

    async def _append(self, event: bytes) -> None:
        if event:
            await self._save_origin()
            self._registry.append(self._stream, event, self._new_tokens)
            self._new_tokens = []

    async def _fail(self, error: RequestError) -> None:
        """End the stream with an error: for good, or only for its present readers."""
        was_refused = not self._refusal.done()
        if was_refused and isinstance(error, UnavailableError | OverloadedError):
            # As a status, so that the client tries again: the model may still be loading.
            self._refusal.set_result(error)
            return
        if was_refused:
            self._refusal.set_result(None)
        if not self._has_saved_origin:
            await self._save_origin()
        event = self._failure_event(error)
        may_be_temporary = was_refused or isinstance(error, UnavailableError | NotResumableError)
        if may_be_temporary and not isinstance(error, CancelledRequestError):
            # Not part of the stream: a later attempt, or the next server, may continue it.
            self._stream.trailer = event + self._dialect.framing.end
        else:
            self._registry.finish(self._stream, self._dialect, event)

    def _failure_event(self, error: RequestError) -> bytes:
        payload = self._encoder.failure_event(error) if self._has_caught_up else None
        if payload is None:
            return self._dialect.error_event(error, len(self._stream.events))
        return self._dialect.framing.event(payload)

    async def _restore_transcripts(self) -> None:
        origin = self._stream.origin
        if len(origin.resolutions) != len(self._job.requests):
            raise NotResumableError("its request is now read differently")
        is_exact = all(resolution.identity for resolution in origin.resolutions)
        if not (is_exact or origin.partial_identity):
            raise NotResumableError("its backend is not exact")

        def restore() -> None:
            numbers = self._stream.tokens
            for start in range(0, len(numbers), 3):
                request_number, choice, token = numbers[start : start + 3]
                self._transcripts[request_number].restore(choice, token)

        await self._service.run_if_heavy(self._state, restore, is_heavy=True)

    def _check_partial_identity(self) -> None:
        """Check what an older store knows of the backend that began the stream.

        That vouches for no token, so all are generated again, and every event is compared.
        """
        stored = self._stream.origin.partial_identity
        backend = self._state.progress.backend
        if stored is None or backend is None:
            return
        fingerprint, _, weights = in_present_form(stored).partition("@")
        info = backend.info()
        has_other_weights = weights and info.weights_digest not in (None, weights)
        if not info.exact or info.fingerprint != fingerprint or has_other_weights:
            raise NotResumableError(f"it was made by {stored}")

    async def _save_origin(self) -> None:
        """Commit what has been settled, before any event that depends on it."""
        origin = self._stream.origin
        resolutions = [transcript.resolution for transcript in self._transcripts]
        if self._has_saved_origin and resolutions == origin.resolutions:
            return
        self._has_saved_origin = True
        origin.resolutions = resolutions
        origin.partial_identity = None
        await self._registry.save_origin(self._stream)
