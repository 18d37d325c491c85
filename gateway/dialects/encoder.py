"""The base of all encoders, which turn a reply's deltas into an API's JSON."""

from __future__ import annotations

import abc
import time
import uuid
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from gateway.serving.progress import Progress


class PlainText(NamedTuple):
    """A whole reply that is no JSON."""

    text: str
    media_type: str


class Encoder(abc.ABC):
    """Encodes one reply: by `whole`, or by `first_events`, `events` and `last_events`.

    Events are JSON values, which the dialect's framing turns into bytes.
    """

    id_prefix: ClassVar[str] = "reply-"
    # The keys in its events whose values differ from run to run, such as timings.
    varying_keys: ClassVar[Collection[str]] = ()

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.id = self.id_prefix + uuid.uuid4().hex
        self.created = int(time.time())
        self.is_resumable = False

    def filtered(self, delta: Delta) -> Delta:
        """Return what the API shows of a delta. Each passes here in order, before any is joined."""
        return delta

    @abc.abstractmethod
    def whole(self, choices: list[Delta]) -> Any:
        """Return a reply's JSON or `PlainText`, from one joined delta for each choice."""

    def first_events(self) -> Iterable[Any]:
        """Return the events to send once the request is admitted, before its prompt is computed."""
        return ()

    @abc.abstractmethod
    def events(self, delta: Delta) -> Iterable[Any]:
        """Return the events that a delta adds to the stream."""

    def last_events(self) -> Iterable[Any]:
        """Return the events to send after the last delta's."""
        return ()

    def ping_event(self) -> Any:
        """Return an event that says nothing new, or None if the framing's own ping will do."""
        return None

    def failure_event(self, error: RequestError) -> Any:
        """Return the event that ends a failed stream, or None for the dialect's usual error."""
        return None

    def refuses_in_stream(self, error: RequestError, headers: Mapping[str, str]) -> bool:
        """Return whether the client must get this refusal as a failed stream, not as a status."""
        return False

    def make_resumable(self, reply_id: str, created: int) -> None:
        """Write the events of a stored stream, which keeps its id and time across restarts."""
        self.id = reply_id
        self.created = created
        self.is_resumable = True

    def is_same_event(self, stored: Any, event: Any) -> bool:
        """Return whether an event that was made again after a restart says what the stored did."""
        # The tokens have been compared, and a stream that an earlier release stored has no receipt.
        keys = (*self.varying_keys, "receipt")
        return bool(_without(keys, stored) == _without(keys, event))


def _without(keys: Collection[str], value: Any) -> Any:
    """Return a JSON value without these keys, at any depth."""
    if isinstance(value, dict):
        return {key: _without(keys, item) for key, item in value.items() if key not in keys}
    if isinstance(value, list):
        return [_without(keys, item) for item in value]
    return value
