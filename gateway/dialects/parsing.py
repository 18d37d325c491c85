"""What a dialect's `parse` function is given, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from backends.contract.sender import IgnoredFields
from gateway.config.schema import Limits
from gateway.dialects.encoder import Encoder
from gateway.http.documents import Json
from gateway.serving.job import Job
from gateway.serving.progress import Progress
from gateway.serving.seal import Seal


@dataclass(frozen=True)
class ParseContext:
    """What a parser and its encoder may know of the server and of the request's progress."""

    limits: Limits
    # The fields that have no effect are added here, for the header `X-Tidemill-Ignored`.
    ignored: IgnoredFields
    progress: Progress
    seal: Seal
    stores_responses: bool

    def unseal(self, sealed: str) -> str:
        """Return sealed reasoning as text. What another server sealed is left out, and reported."""
        if not sealed:
            return ""
        reasoning = self.seal.unseal(sealed)
        if reasoning is None:
            self.ignored.add("sealed_thought")
        return reasoning or ""


class History(Protocol):
    """The stored turns of one request, in an API that keeps conversations on the server."""

    async def recall(self, document: Json) -> Json:
        """Return the body with all that it refers to written out."""

    async def save(self, encoder: Encoder) -> Json:
        """Store the finished reply. Return the fields of the whole reply that this has changed."""


@dataclass(frozen=True)
class ParsedRequest:
    """What a body asks of a model, and how its reply is to be written."""

    job: Job
    encoder: Encoder
    streams: bool = False
    session_id: str | None = None
    # Filled in from the endpoint.
    history: History | None = None
