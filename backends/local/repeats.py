"""Ends a forced run of calls when one repeats: a model that may not answer often loops."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from dataclasses import replace

from backends.contract.output import ToolCall


class RepeatFilter:
    """Holds a call back for as long as it may turn out to be an earlier one."""

    def __init__(self) -> None:
        # Each tool's arguments so far, sorted, so that those that start alike are neighbours.
        self._earlier = defaultdict[str | None, list[str]](list)
        self._same_tool: list[str] = []
        self._alike = 0, 0
        self._pieces: list[str] = []
        self._length = 0
        self._held: ToolCall | None = None
        self.has_repeated = False

    def push(self, pieces: list[ToolCall], *, last: bool = False) -> list[ToolCall]:
        passed = []
        for piece in pieces:
            if self.has_repeated:
                break
            if piece.id is not None:
                self._start(piece)
            if not self._may_repeat(piece.arguments):
                passed.append(self._release() if self._held else piece)
        if last and self._held and not self.has_repeated:
            passed.append(self._release())
        return passed

    def _start(self, call: ToolCall) -> None:
        insort(self._same_tool, "".join(self._pieces))
        self._held, self._pieces, self._length = call, [], 0
        self._same_tool = self._earlier[call.name]
        self._alike = 0, len(self._same_tool)

    def _may_repeat(self, text: str) -> bool:
        earlier, place = self._same_tool, slice(self._length, self._length + len(text))
        self._alike = first, end = (
            bisect_left(earlier, text, *self._alike, key=lambda each: each[place]),
            bisect_right(earlier, text, *self._alike, key=lambda each: each[place]),
        )
        self._pieces.append(text)
        self._length = place.stop
        self.has_repeated = first < end and len(earlier[first]) == self._length
        return first < end

    def _release(self) -> ToolCall:
        assert self._held is not None
        call, self._held = replace(self._held, arguments="".join(self._pieces)), None
        return call
