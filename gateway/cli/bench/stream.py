"""Reads a streamed reply, and notes when its tokens came."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import orjson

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
    """Servers put the message in `error.message`, `error`, `message` or `detail`."""
    for key in ("error", "message", "detail"):
        if isinstance(document, dict) and document.get(key):
            return error_text(document[key])
    printable = "".join(each if each.isprintable() else " " for each in str(document)[:300])
    return " ".join(printable.split())


async def read_stream(received: AsyncIterator[bytes], sample: Sample) -> None:
    finished = False
    pending = b""
    async for piece in received:
        now = time.perf_counter()
        # Split as bytes: text splitting also breaks at U+2028, which JSON strings may hold.
        *lines, pending = (pending + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                finished |= data == b"[DONE]" or _note_event(data, now, sample)
    if not finished:
        raise ReplyError("the stream ended before the reply was complete")


def _note_event(data: bytes, now: float, sample: Sample) -> bool:
    """Whether the event finishes a choice."""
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
    return bool(choice.get("text")) or any(map((choice.get("delta") or {}).get, _OUTPUT_FIELDS))
