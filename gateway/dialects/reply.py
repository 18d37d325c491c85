"""One request's way from deltas to its dialect's events, or to a whole body."""

from __future__ import annotations

import abc
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.serving.call import Call


class Reply(abc.ABC):
    """Choices are numbered through all of its `requests`."""

    id_prefix = "reply"
    # Whether its stream keeps the deltas that it has sent.
    keeps_deltas = False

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
        self.id, self.created = f"{self.id_prefix}-{uuid.uuid4().hex}", int(time.time())

    @abc.abstractmethod
    def whole(self, choices: list[Delta]) -> Any:
        """The body, as JSON values."""

    @abc.abstractmethod
    def events(self, delta: Delta) -> Iterable[Any]:
        """The payloads that a delta adds to the stream."""

    def last_events(self) -> Iterable[Any]:
        return ()

    def weight(self, delta: Delta, scores: int) -> int:
        """How many tokens and scores the events of a delta with so many `scores` will show.
        Heavy ones are built on a thread."""
        return len(delta.tokens) + scores

    def repeats(self, stored: Any, event: Any) -> bool:
        """Whether an event that was made again after a restart says what the stored one said."""
        return bool(stored == event)
