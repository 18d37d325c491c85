"""One request's way from deltas to its dialect's events, or to a whole body."""

from __future__ import annotations

import abc
import time
import uuid
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, TypeAlias

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.serving.call import Call
from gateway.serving.service import Service
from gateway.serving.transcript import Transcript

Json: TypeAlias = dict[str, Any]

# Writing so much of a vector takes about as long as writing a token.
_VECTOR_BYTES_OF_A_TOKEN = 64


class Reply(abc.ABC):
    """Choices are numbered through all of its `requests`."""

    id_prefix = "reply-"
    # Whether its stream keeps the deltas that it has sent.
    keeps_deltas = False
    # The keys in its events whose values differ from run to run, such as timings.
    varying_keys: ClassVar[Collection[str]] = ()

    def __init__(
        self,
        call: Call,
        requests: Sequence[GenerationRequest],
        *,
        model: str | None,
        streams: bool,
        session_id: str | None = None,
    ) -> None:
        self.call, self.requests = call, requests
        self.model, self.streams, self.session_id = model, streams, session_id
        self.id, self.created = self.id_prefix + uuid.uuid4().hex, int(time.time())
        # Whether all events so far have been sent, so that a `ping_event` may come next.
        self.awaits_delta = False
        # If its stream is resumable, one for each request.
        self.transcripts: Sequence[Transcript] | None = None

    def generation(self, service: Service) -> AbstractAsyncContextManager[AsyncIterator[Delta]]:
        return service.generate(self.call, self.model, self.requests, self.transcripts)

    @abc.abstractmethod
    def whole(self, choices: list[Delta]) -> Any:
        """The body, as JSON values."""

    @abc.abstractmethod
    def events(self, delta: Delta) -> Iterable[Any]:
        """The payloads that a delta adds to the stream."""

    def first_events(self) -> Iterable[Any]:
        """Sent once the request is admitted, before its prompt is computed."""
        return ()

    def last_events(self) -> Iterable[Any]:
        return ()

    def ping_event(self) -> Any:
        """An event that says nothing new, for clients that never see the framing's own ping.

        None where there is no need for one.
        """
        return None

    def failure_event(self, error: RequestError) -> Any:
        """None for the dialect's usual error."""
        return None

    def refuses_in_stream(self, error: RequestError, headers: Mapping[str, str]) -> bool:
        """Whether the client must get this refusal as a failed stream, and not as a status."""
        return False

    async def conclude(self, service: Service) -> Json:
        """Called after the last delta, and before the client can know that it was the last.

        Returns the fields of the whole reply that it has changed."""
        return {}

    def weight(self, delta: Delta, scores: int) -> int:
        """How many tokens and scores the events of a delta with so many `scores` will show.
        Heavy ones are built on a thread."""
        return len(delta.tokens) + scores + len(delta.vector) // _VECTOR_BYTES_OF_A_TOKEN

    def repeats(self, stored: Any, event: Any) -> bool:
        """Whether an event that was made again after a restart says what the stored one said."""
        return bool(_without(self.varying_keys, stored) == _without(self.varying_keys, event))


def _without(keys: Collection[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without(keys, each) for key, each in value.items() if key not in keys}
    if isinstance(value, list):
        return [_without(keys, each) for each in value]
    return value
