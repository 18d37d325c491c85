"""Splits a reply into reasoning, content and tool calls as it arrives.

Streamed and plain replies both come from here, and no result depends on how the text was cut.
"""

from __future__ import annotations

import enum
import hashlib
import re
from dataclasses import dataclass

from backends.chat.tool_format import ToolFormat
from backends.contract.output import Delta, ToolCall
from backends.text.stops import unfinished_length

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_HEADER = re.compile(r'"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')


class Thinking(enum.Enum):
    NEVER = enum.auto()
    MAY_OPEN = enum.auto()
    # The prompt has opened the block.
    OPEN = enum.auto()


@dataclass(frozen=True)
class ReplyShape:
    thinking: Thinking = Thinking.NEVER
    tool_format: ToolFormat | None = None
    tool_names: tuple[str, ...] = ()

    @property
    def markers(self) -> set[str]:
        """What the parser must see, even where the tokenizer counts it as a special token."""
        tags = set() if self.thinking is Thinking.NEVER else {THINK_OPEN, THINK_CLOSE}
        return tags | ({self.tool_format.marker} if self.tool_format else set())


class _State(enum.Enum):
    START = enum.auto()
    REASONING = enum.auto()
    ANSWER_START = enum.auto()
    CONTENT = enum.auto()
    HEADER = enum.auto()
    ARGUMENTS = enum.auto()


class _JsonEnd:
    """Finds the brace that closes an object."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False

    def find(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return index + 1
        return None


class ReplyParser:
    def __init__(self, shape: ReplyShape, id_seed: bytes = b"") -> None:
        """Call ids derive from `id_seed`, so that a repeated request repeats them."""
        self._shape, self._id_seed = shape, hashlib.sha256(id_seed)
        self._state = {
            Thinking.NEVER: _State.ANSWER_START,
            Thinking.MAY_OPEN: _State.START,
            Thinking.OPEN: _State.REASONING,
        }[shape.thinking]
        self._pending = ""
        self._drops_whitespace = shape.thinking is Thinking.OPEN
        self._calls = 0
        self._json = _JsonEnd()

    @property
    def is_reasoning(self) -> bool:
        return self._state is _State.REASONING

    @property
    def made_whole_calls(self) -> bool:
        return self._calls > 0 and self._state is _State.HEADER

    def push(self, text: str, delta: Delta, *, last: bool = False) -> None:
        """Add to `delta` whatever has become certain."""
        self._pending += text
        while self._advance(delta, last):
            pass

    def _advance(self, delta: Delta, last: bool) -> bool:
        """Return True if the state changed."""
        if self._drops_whitespace:
            self._pending = self._pending.lstrip()
            self._drops_whitespace = not self._pending
        match self._state:
            case _State.START:
                return self._look_for_thinking(last)
            case _State.REASONING:
                text, closed = self._take_until(THINK_CLOSE, last)
                delta.reasoning += text
                self._drops_whitespace |= closed
                return closed and self._enter(_State.ANSWER_START)
            case _State.ANSWER_START:
                return self._look_for_bare_call(last)
            case _State.CONTENT:
                tools = self._shape.tool_format
                text, called = self._take_until(tools.marker if tools else "", last)
                delta.text += text
                return called and self._enter(_State.HEADER)
            case _State.HEADER:
                return self._read_header(delta)
            case _State.ARGUMENTS:
                return self._read_arguments(delta)

    def _enter(self, state: _State) -> bool:
        self._state = state
        return True

    def _look_for_thinking(self, last: bool) -> bool:
        start = self._pending.lstrip()
        if start.startswith(THINK_OPEN):
            self._pending, self._drops_whitespace = start.removeprefix(THINK_OPEN), True
            return self._enter(_State.REASONING)
        return (last or not THINK_OPEN.startswith(start)) and self._enter(_State.ANSWER_START)

    def _look_for_bare_call(self, last: bool) -> bool:
        tools = self._shape.tool_format
        headers = (
            [] if not tools or tools.marker else list(map(tools.header, self._shape.tool_names))
        )
        if self._pending.startswith(tuple(headers)):
            return self._enter(_State.HEADER)
        undecided = not last and any(header.startswith(self._pending) for header in headers)
        return not undecided and self._enter(_State.CONTENT)

    def _take_until(self, marker: str, last: bool) -> tuple[str, bool]:
        """The text that is safe to show, and whether the marker came. Whitespace that leads up
        to a marker is dropped with it."""
        text = self._pending
        if marker and marker in text:
            text, _, self._pending = text.partition(marker)
            return text.rstrip(), True
        ready = text
        if marker and not last:
            ready = text[: len(text) - unfinished_length(text, [marker])].rstrip()
        self._pending = text[len(ready) :]
        return ready, False

    def _read_header(self, delta: Delta) -> bool:
        if not (header := _HEADER.search(self._pending)):
            return False
        (digest := self._id_seed.copy()).update(str(self._calls).encode())
        delta.tool_calls.append(ToolCall(self._calls, f"call_{digest.hexdigest()[:24]}", header[1]))
        self._calls += 1
        self._pending = self._pending[header.end() :]
        return self._enter(_State.ARGUMENTS)

    def _read_arguments(self, delta: Delta) -> bool:
        end = self._json.find(self._pending)
        text = self._pending[:end]
        self._pending = self._pending[len(text) :]
        if delta.tool_calls and delta.tool_calls[-1].index == self._calls - 1:
            delta.tool_calls[-1].arguments += text
        elif text:
            delta.tool_calls.append(ToolCall(self._calls - 1, arguments=text))
        return end is not None and self._enter(_State.HEADER)
