"""A reply as a series of segments, for APIs that open and close each part of it in turn."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from backends.contract.errors import BadGatewayError
from backends.contract.output import Delta, ToolCall
from gateway.dialects.encoder import Encoder
from gateway.http.documents import Json
from gateway.serving.progress import Progress

SegmentKind: TypeAlias = Literal["reasoning", "text", "tool_call"]
_NO_TOOL_CALL = ToolCall(-1)


@dataclass
class Segment:
    """A run of reasoning, a run of text, or one tool call."""

    kind: SegmentKind
    index: int
    # A tool call's first fragment, which has its id and name.
    tool_call: ToolCall
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text so far, or a tool call's arguments."""
        return "".join(self.fragments)


class SegmentEncoder(Encoder):
    """Cuts the deltas of a single choice into segments. A subclass gives the events for each."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(progress)
        self.segments: list[Segment] = []
        self.last_delta: Delta | None = None

    @abc.abstractmethod
    def start_events(self, segment: Segment) -> Iterator[Json]: ...

    @abc.abstractmethod
    def text_events(self, segment: Segment, text: str) -> Iterator[Json]: ...

    @abc.abstractmethod
    def end_events(self, segment: Segment) -> Iterator[Json]: ...

    @abc.abstractmethod
    def snapshot(self) -> Json:
        """Return the whole reply as it stands."""

    def whole(self, choices: list[Delta]) -> Json:
        # Making the events is what builds the segments.
        for _ in self.events(choices[0]):
            pass
        return self.snapshot()

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._add("reasoning", delta.reasoning)
        if delta.text:
            yield from self._add("text", delta.text)
        for tool_call in delta.tool_calls:
            yield from self._add("tool_call", tool_call.arguments, tool_call)
        if delta.finish_reason:
            self.last_delta = delta
            if not self.segments:
                yield from self._add("text", "")
            yield from self.end_events(self.segments[-1])

    def _add(
        self, kind: SegmentKind, text: str, tool_call: ToolCall = _NO_TOOL_CALL
    ) -> Iterator[Json]:
        """Add text to the open segment if it belongs there, and else to a new one."""
        segment = self.segments[-1] if self.segments else None
        if segment is None or segment.kind != kind or segment.tool_call.index != tool_call.index:
            if kind == "tool_call" and not tool_call.name:
                raise BadGatewayError("the backend sent pieces of several calls in turn")
            if segment:
                yield from self.end_events(segment)
            segment = Segment(kind, len(self.segments), tool_call)
            self.segments.append(segment)
            yield from self.start_events(segment)
        if text:
            segment.fragments.append(text)
            yield from self.text_events(segment, text)
