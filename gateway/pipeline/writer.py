"""Feeds a reply's deltas to its encoder, off the event loop where they are heavy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from backends.contract.output import Delta, join_deltas
from gateway.dialects.dialect import Endpoint
from gateway.dialects.encoder import PlainText
from gateway.dialects.parsing import ParsedRequest
from gateway.http.documents import Json
from gateway.http.responses import JsonResponse, WholeResponse
from gateway.pipeline.cost import StreamCost, has_long_echo, is_heavy_reply
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

# Turns an event's payload into its bytes, or into none if it is not to be sent.
Frame = Callable[[Any], bytes]


class ReplyWriter:
    """Writes one reply, as a stream of events or as a whole body."""

    def __init__(
        self, service: Service, state: RequestState, endpoint: Endpoint, parsed: ParsedRequest
    ) -> None:
        self._service = service
        self._state = state
        self._encoder = parsed.encoder
        self._choices = parsed.job.choices
        self._history = parsed.history
        self._allowance = service.allowance_of(state)
        self._repeats_output = endpoint.repeats_output
        self._cost = StreamCost(parsed.job.requests, repeats_output=endpoint.repeats_output)
        # Whether all events so far have been sent, so that a ping would overtake none.
        self._awaits_delta = False

    async def stream(
        self, deltas: AsyncIterator[Delta], frame: Frame, send: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """Encode the deltas as they come, and send each event."""
        for event in await self._outer_events(self._encoder.first_events, frame):
            await send(event)
        try:
            self._awaits_delta = True
            async for delta in deltas:
                self._awaits_delta = False
                for event in await self._delta_events(delta, frame):
                    await send(event)
                self._awaits_delta = True
        finally:
            self._awaits_delta = False
        await self._save()
        for event in await self._outer_events(self._encoder.last_events, frame):
            await send(event)

    def ping_event(self) -> Any:
        """Return the encoder's ping, or None if one cannot come at this point of the stream."""
        return self._encoder.ping_event() if self._awaits_delta else None

    async def whole(self, deltas: list[Delta]) -> WholeResponse:
        """Encode all deltas of a reply as one response."""
        is_heavy = is_heavy_reply(deltas, self._allowance.scores, self._state.body_bytes)

        def encode() -> Any:
            shown = list(map(self._shown, deltas))
            return self._encoder.whole(_whole_choices(shown))

        document = await self._service.run_if_heavy(self._state, encode, is_heavy=is_heavy)
        if isinstance(document, PlainText):
            return WholeResponse(document.text, media_type=document.media_type)
        if changed := await self._save():
            document = document | changed
        serialise = partial(JsonResponse, document)
        return await self._service.run_if_heavy(self._state, serialise, is_heavy=is_heavy)

    def _shown(self, delta: Delta) -> Delta:
        if delta.finish_reason:
            self._state.progress.note_ending(delta, self._choices)
        return self._encoder.filtered(delta)

    async def _delta_events(self, delta: Delta, frame: Frame) -> list[bytes]:
        if has_long_echo(delta):
            scores = await self._service.run_if_heavy(
                self._state, lambda: delta.scores, is_heavy=True
            )
        else:
            scores = delta.scores

        def encode() -> list[bytes]:
            shown = self._shown(delta)
            return [frame(payload) for payload in self._encoder.events(shown)]

        is_heavy = self._cost.is_heavy(delta, scores)
        events = await self._service.run_if_heavy(self._state, encode, is_heavy=is_heavy)
        if scores and not self._repeats_output:
            self._allowance.free_scores(scores)
        return events

    async def _outer_events(
        self, payloads: Callable[[], Iterable[Any]], frame: Frame
    ) -> list[bytes]:
        """Encode the events before the first delta, or those after the last."""

        def encode() -> list[bytes]:
            return [frame(payload) for payload in payloads()]

        if self._repeats_output:
            return await self._service.run_sized(self._state, encode)
        return encode()

    async def _save(self) -> Json:
        """Store the reply, if its API does so, before the client can know that it has ended."""
        return await self._history.save(self._encoder) if self._history else {}


def _whole_choices(deltas: list[Delta]) -> list[Delta]:
    by_choice: defaultdict[int, list[Delta]] = defaultdict(list)
    for delta in deltas:
        by_choice[delta.index].append(delta)
    return [join_deltas(by_choice[index]) for index in sorted(by_choice)]
