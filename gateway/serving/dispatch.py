"""Runs one request at a model's backends: chooses one, fails over, and measures."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator

from backends.contract.errors import RequestError, UnavailableError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.serving.attempt import Attempt
from gateway.serving.balancing import candidates, twins
from gateway.serving.meter import Meter
from gateway.serving.metrics import Metrics, labels_of
from gateway.serving.model_entry import ModelEntry
from gateway.serving.request_state import RequestState
from gateway.serving.transcript import CannotContinueError, Resolution, Transcript

log = logging.getLogger("tidemill.request")

# A twin may be full with the other replies that have moved, or be back before its probe tells.
_TWIN_WAIT_SECONDS = 10.0
_RETRY_SECONDS = 0.25


class Dispatch(AsyncIterator[Delta]):
    """The deltas of one request, from whichever backend serves it.

    Before the first delta any backend can step in; after it, only a twin. With a `transcript`,
    the reply goes on from whatever that holds, and is kept in it.
    """

    def __init__(
        self,
        state: RequestState,
        entries: list[ModelEntry],
        request: GenerationRequest,
        metrics: Metrics,
        transcript: Transcript | None,
    ) -> None:
        self.request = request
        self._state = state
        self._entries = entries
        self._metrics = metrics
        self._meter = Meter(metrics, state, entries[0], request)
        self._transcript = transcript or Transcript(Resolution())
        self._is_resumable = transcript is not None
        self._may_move = False
        # The events of a resumable stream must not depend on timing.
        self._round_robin = _RoundRobin(request.choices) if self._is_resumable else None
        self._ready: deque[Delta] = deque()
        # The backends that have broken off, with how many deltas the reply had by then.
        self._broke_off_at: dict[ModelEntry, int] = {}

    async def start(self) -> None:
        """Have a backend admit the request. Unless this raises, `close` must follow."""
        request = self._transcript.resolved(self.request)
        identity = self._transcript.resolution.identity
        if identity:
            self._follow(await self._start_with_identity(request, identity))
        else:
            self._follow(await self._start_anywhere(request))
        if len(self._entries) > 1 and not (request.pooling or request.decision):
            self._may_move = self._attempt.identity is not None

    async def __anext__(self) -> Delta:
        while not self._ready:
            try:
                delta = await self._attempt.next_delta()
            except RequestError as error:
                if self._may_move and self._is_backends_fault(error) and await self._move():
                    continue
                raise
            if delta is None:
                raise StopAsyncIteration
            self._accept(delta)
        delta = self._ready.popleft()
        self._meter.note(delta)
        return delta

    async def close(self) -> None:
        self._meter.settle(self._attempt.deltas)
        await self._attempt.close()

    def _accept(self, delta: Delta) -> None:
        """Queue a delta to be passed on, unless an earlier run has done that."""
        has_transcript = self._may_move or self._is_resumable
        if has_transcript and not self._transcript.add(delta):
            self.request.sender.allowance.free_scores(delta.scores)
        elif self._round_robin:
            self._ready += self._round_robin.add(delta)
        else:
            self._ready.append(delta)

    def _is_backends_fault(self, error: RequestError) -> bool:
        if error is self._state.interruption:
            return False
        return error.status >= 500 or error.status == 429

    async def _start_at(self, entry: ModelEntry, request: GenerationRequest) -> Attempt:
        attempt = Attempt(self._state, entry, self._meter)
        await attempt.start(request, waits_for_delta=len(self._entries) > 1)
        return attempt

    def _follow(self, attempt: Attempt) -> None:
        """Take the deltas from this attempt from now on."""
        self._attempt = attempt
        self._state.progress.backend = attempt.info_source
        self._state.backend_name = attempt.entry.label
        self._meter.follow(attempt.entry)
        self._transcript.begin_run(attempt.identity, attempt.info_source.info().context_length)

    async def _start_anywhere(self, request: GenerationRequest) -> Attempt:
        """Start a new reply at the first backend that takes it."""
        untried = deque(candidates(self._entries, request))
        while untried:
            entry = untried.popleft()
            try:
                return await self._start_at(entry, request)
            except RequestError as error:
                if not self._is_backends_fault(error):
                    raise
                if len(self._entries) > 1:
                    self._metrics.failovers.labels(*labels_of(entry)).inc()
                if not untried:
                    raise
        raise UnavailableError(f"no backend of {self._state.progress.model!r} can serve now")

    async def _start_with_identity(self, request: GenerationRequest, identity: str) -> Attempt:
        """Go on with a stored reply, at a backend that has the identity of its first run."""
        cause = f"it was made by {identity}"
        outage = None
        for entry in self._entries:
            # One that is not loaded has yet to tell its identity.
            if entry.loaded and entry.backend.info().exact_identity not in (None, identity):
                continue
            try:
                attempt = await self._start_at(entry, request)
            except RequestError as error:
                if error is self._state.interruption:
                    raise
                if self._is_backends_fault(error):
                    outage = error
                cause = str(error)
                continue
            mismatch = self._mismatch(attempt)
            if mismatch is None:
                return attempt
            cause = mismatch
            await attempt.close()
        raise outage or CannotContinueError(cause)

    def _mismatch(self, attempt: Attempt) -> str | None:
        """Return why this attempt would not go on as the reply began, if so."""
        identity = self._transcript.resolution.identity
        if attempt.identity != identity:
            return f"it was made by {identity}"
        if attempt.first_delta and not self._transcript.has_same_media(attempt.first_delta):
            return "its images or videos are no longer the same"
        return None

    async def _move(self) -> bool:
        """Move the reply from a backend that has broken off to a twin. Return whether it moved."""
        lost = self._attempt
        await lost.close()
        position = self._transcript.deltas
        self._broke_off_at[lost.entry] = position
        # A fault that comes of the request itself would come at the same place on each of them.
        excluded = {entry for entry, at in self._broke_off_at.items() if at == position}
        twin = await self._start_at_twin(lost, excluded)
        outcome = "continued" if twin else "lost"
        self._metrics.continuations.labels(*labels_of(lost.entry), outcome).inc()
        if twin is None:
            return False
        log.info("A reply moves from %s to %s", lost.entry.label, twin.entry.label)
        self._follow(twin)
        return True

    async def _start_at_twin(self, lost: Attempt, excluded: set[ModelEntry]) -> Attempt | None:
        """Try the twins again and again, until one takes the reply or the time is up."""
        request = self._transcript.resolved(self.request)
        deadline = time.monotonic() + _TWIN_WAIT_SECONDS
        while True:
            all_twins = twins(self._entries, lost.entry.kind, lost.identity)
            remaining = [entry for entry in all_twins if entry not in excluded]
            if not remaining:
                return None
            for entry in remaining:
                try:
                    attempt = await self._start_at(entry, request)
                except RequestError as error:
                    if error is self._state.interruption:
                        raise
                    if not self._is_backends_fault(error):
                        excluded.add(entry)
                    continue
                if self._mismatch(attempt) is None:
                    return attempt
                excluded.add(entry)
                await attempt.close()
            if time.monotonic() > deadline:
                return None
            async with self._state.interruptible():
                await asyncio.sleep(_RETRY_SECONDS)


class _RoundRobin:
    """Orders deltas so that the unfinished choices alternate strictly."""

    def __init__(self, choices: int) -> None:
        self._turns = deque(range(choices))
        self._held: defaultdict[int, deque[Delta]] = defaultdict(deque)

    def add(self, arrival: Delta) -> list[Delta]:
        """Take a delta, and return those whose turn has now come."""
        self._held[arrival.index].append(arrival)
        due = []
        while self._turns and self._held[self._turns[0]]:
            choice = self._turns.popleft()
            delta = self._held[choice].popleft()
            due.append(delta)
            if not delta.finish_reason:
                self._turns.append(choice)
        return due
