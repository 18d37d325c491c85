"""One request's way from deltas to its dialect's events, or to a whole body."""

from __future__ import annotations

import abc
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.serving.call import Call


class Reply(abc.ABC):
    """Choices are numbered through all of its `requests`."""

    id_prefix = "reply"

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
        """The body, as JSON values. Runs off the event loop."""

    @abc.abstractmethod
    def events(self, deltas: AsyncIterator[Delta]) -> AsyncGenerator[Any]:
        """The payloads of a stream."""

    def repeats(self, stored: Any, event: Any) -> bool:
        """Whether an event that was made again after a restart says what the stored one said."""
        return bool(stored == event)
