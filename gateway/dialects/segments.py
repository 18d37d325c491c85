"""A reply as a series of thoughts, texts and calls, for APIs that open and close each in turn."""

from __future__ import annotations

import abc
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson
import pydantic_core

from backends.contract.errors import BadGatewayError
from backends.contract.output import Delta, ToolCall
from backends.contract.request import GenerationRequest
from gateway.dialects.reply import Json, Reply
from gateway.serving.call import Call


@dataclass
class Segment:
    kind: Literal["thought", "text", "call"]
    index: int
    # A call's first piece.
    call: ToolCall = field(default_factory=lambda: ToolCall(-1))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class SegmentedReply(Reply):
    """For one choice."""

    keeps_deltas = True

    def __init__(
        self, call: Call, request: GenerationRequest, *, model: str | None, streams: bool
    ) -> None:
        super().__init__(call, [request], model=model, streams=streams)
        self.segments: list[Segment] = []
        # The last delta, once it has come.
        self.ending: Delta | None = None

    @abc.abstractmethod
    def opened(self, segment: Segment) -> Iterator[Json]: ...

    @abc.abstractmethod
    def grown(self, segment: Segment, text: str) -> Iterator[Json]: ...

    @abc.abstractmethod
    def closed(self, segment: Segment) -> Iterator[Json]: ...

    @abc.abstractmethod
    def summary(self) -> Json:
        """The whole body, from the segments."""

    def whole(self, choices: list[Delta]) -> Json:
        for _ in self.events(choices[0]):
            pass
        return self.summary()

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._add(Segment("thought", len(self.segments)), delta.reasoning)
        if delta.text:
            yield from self._add(Segment("text", len(self.segments)), delta.text)
        for piece in delta.tool_calls:
            yield from self._add(Segment("call", len(self.segments), piece), piece.arguments)
        if delta.finish_reason:
            self.ending = delta
            if not self.segments:
                yield from self._add(Segment("text", 0), "")
            yield from self.closed(self.segments[-1])

    def _add(self, new: Segment, text: str) -> Iterator[Json]:
        last = self.segments[-1] if self.segments else None
        if last is None or (last.kind, last.call.index) != (new.kind, new.call.index):
            if new.kind == "call" and not new.call.name:
                raise BadGatewayError("the backend sent pieces of several calls in turn")
            yield from self.closed(last) if last else ()
            self.segments.append(last := new)
            yield from self.opened(new)
        if text:
            last.pieces.append(text)
            yield from self.grown(last, text)


def arguments_so_far(text: str) -> Json:
    """Of a call that may have been cut off."""
    with contextlib.suppress(ValueError):
        if isinstance(
            found := pydantic_core.from_json(text, allow_partial="trailing-strings"), dict
        ):
            return found
    return {}


def is_whole_object(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(orjson.loads(text), dict)
    return False


def arguments_object(text: str) -> Any:
    """For a reply of one line. As the model wrote them, since orjson cannot write every integer."""
    if is_whole_object(text):
        return orjson.Fragment(re.sub(r"[\r\n]", " ", text))
    return orjson.Fragment(pydantic_core.to_json(arguments_so_far(text), inf_nan_mode="null"))
