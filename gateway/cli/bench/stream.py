"""Reads a streamed reply, and notes when its tokens came."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from backends.contract.errors import BadGatewayError
from backends.upstream.lines import DONE, event_data

_OUTPUT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


class ReplyError(Exception):
    """The server did not answer as OpenAI's API says that it should."""


@dataclass
class Sample:
    """One request. Times are `time.perf_counter()`."""

    started: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int | None = None
    reported_tokens: int | None = None
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return len(self.arrivals) if self.reported_tokens is None else self.reported_tokens


def error_text(document: Any) -> str:
    """Return the message that a server has put in `error`, `message` or `detail`."""
    for key in ("error", "message", "detail"):
        if isinstance(document, dict) and document.get(key):
            return error_text(document[key])
    printable = "".join(
        character if character.isprintable() else " " for character in str(document)[:300]
    )
    return " ".join(printable.split())


async def read_stream(received: AsyncIterator[bytes], sample: Sample) -> None:
    """Read a reply's events into its sample."""
    arrived_at = 0.0

    async def timed_chunks() -> AsyncIterator[bytes]:
        # Events that came together get one time, however long they take to parse.
        nonlocal arrived_at
        async for chunk in received:
            arrived_at = time.perf_counter()
            yield chunk

    is_finished = False
    try:
        async for data in event_data(timed_chunks()):
            if data == DONE:
                is_finished = True
            elif data:
                is_finished |= _note_event(data, arrived_at, sample)
    except BadGatewayError:
        raise ReplyError("the stream holds a line that is too long") from None
    if not is_finished:
        raise ReplyError("the stream ended before the reply was complete")


def _note_event(data: bytes, now: float, sample: Sample) -> bool:
    """Add an event to its sample, and return whether it finishes a choice."""
    try:
        event = orjson.loads(data)
        if event.get("error"):
            raise ReplyError(f"error in the stream: {error_text(event)}")
        if usage := event.get("usage"):
            sample.prompt_tokens = int(usage["prompt_tokens"])
            sample.reported_tokens = int(usage["completion_tokens"])
        choices = event.get("choices") or []
        if any(map(_has_output, choices)):
            sample.arrivals.append(now)
        return any(choice.get("finish_reason") for choice in choices)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ReplyError("the stream holds an event that is not in OpenAI's format") from None


def _has_output(choice: dict[str, Any]) -> bool:
    if choice.get("text"):
        return True
    delta = choice.get("delta") or {}
    return any(delta.get(name) for name in _OUTPUT_FIELDS)
