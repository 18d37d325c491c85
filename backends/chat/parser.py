"""Splits a reply into reasoning, content and tool calls as it arrives.

Streamed and plain replies both come from here, and no result depends on how the text was cut.
"""

from __future__ import annotations

import functools
import hashlib
from typing import NamedTuple

import regex

from backends.chat.argument_reader import read_arguments
from backends.chat.reader import Reader, Reading, Write
from backends.chat.shape import ReplyShape, Thinking
from backends.chat.tool_format import GAP_PATTERN, ID, ID_PATTERN, NAME, ToolFormat, pieces_of
from backends.contract.output import Delta, ToolCall
from backends.contract.request import TOOL_NAME


class _Patterns(NamedTuple):
    first: regex.Pattern[str]
    next: regex.Pattern[str]
    end: regex.Pattern[str]


@functools.cache
def _patterns(form: ToolFormat) -> _Patterns:
    def one_of(*layouts: str) -> str:
        known = {NAME: f"(?P<name>{TOOL_NAME})", ID: ID_PATTERN}
        written = (
            "".join(
                GAP_PATTERN if piece.isspace() else known.get(piece) or regex.escape(piece)
                for piece in pieces_of(layout)
            )
            for layout in layouts
        )
        return f"(?:{'|'.join(written)})"

    head, tail = one_of(*form.heads), one_of(*form.tails)
    between = "(?!)" if form.between is None else one_of(form.between)
    sources = one_of(form.before) + head, tail + between + head, tail + one_of(form.after)
    return _Patterns(*map(regex.compile, sources))


class _Trimmed:
    """Holds whitespace back until other text follows, since it goes with a marker that does."""

    def __init__(self, write: Write) -> None:
        self._write, self._spaces = write, list[str]()

    def add(self, text: str) -> None:
        if solid := text.rstrip():
            self.flush()
            self._write(solid)
        self._spaces.append(text[len(solid) :])

    def flush(self) -> None:
        self._write("".join(self._spaces))
        self._spaces.clear()


class ReplyParser:
    def __init__(self, shape: ReplyShape, id_seed: bytes = b"") -> None:
        """Call ids derive from `id_seed`, so that a repeated request repeats them."""
        self._shape, self._id_seed = shape, hashlib.sha256(id_seed)
        self._reader, self._delta, self._calls = Reader(), Delta(), 0
        self._reading = self._read() if shape.thought_format or shape.tool_format else None
        self._has_answered = False
        self.is_reasoning = shape.thinking is Thinking.OPEN
        self.made_whole_calls = False
        # Whether the format's closing text followed the last call.
        self.closed_calls = False

    @property
    def undecided(self) -> str:
        """Text that may be the start of a marker."""
        return self._reader.unread

    def push(self, text: str, delta: Delta, *, last: bool = False) -> None:
        """Add to `delta` whatever has become certain."""
        if self._reading is None:
            delta.text += text
            return
        self._delta = delta
        self._reader.feed(text, last=last)
        next(self._reading, None)

    def _read(self) -> Reading[None]:
        if head := (yield from self._read_to_calls()):
            yield from self._read_calls(head)
        yield from self._reader.until((), len)

    def _read_to_calls(self) -> Reading[regex.Match[str] | None]:
        reader, shape = self._reader, self._shape
        thought, form = shape.thought_format, shape.tool_format
        has_thought = False
        is_answering = is_framed = bool(shape.answer_so_far)
        if self.is_reasoning:
            has_thought = yield from self._read_thought()
        while True:
            space = ""
            if not is_answering:
                space = yield from reader.span()
                frames = thought and (has_thought or thought.framing != "after_thought")
                opens = thought.answer_opens if thought and frames else ()
                if thought and (yield from reader.take(thought.open)):
                    has_thought = yield from self._read_thought()
                    continue
                if form and form.bare and (head := (yield from self._head(_patterns(form).first))):
                    return head
                is_framed = bool(opens and (yield from reader.take(*opens)))
                space = "" if has_thought or is_framed or self._has_answered else space
            closes = thought and (is_framed or not thought.answer_opens) and thought.answer_close
            marker = yield from self._read_answer(space, closes or "")
            if marker is None:
                return None
            if form and marker == form.marker:
                return (yield from self._head(_patterns(form).first))
            is_answering, self._has_answered = False, True

    def _read_thought(self) -> Reading[bool]:
        assert self._shape.thought_format is not None
        self.is_reasoning, text = True, _Trimmed(self._add_reasoning)
        yield from self._reader.span()
        if (yield from self._reader.until((self._shape.thought_format.close,), text.add)):
            self.is_reasoning = False
        else:
            text.flush()
        return True

    def _read_answer(self, space: str, close: str) -> Reading[str | None]:
        form = self._shape.tool_format
        if not (markers := tuple(filter(None, (close, form.marker if form else "")))):
            self._add_text(space)
            return (yield from self._reader.until((), self._add_text))
        text = _Trimmed(self._add_text)
        text.add(space)
        if not (marker := (yield from self._reader.until(markers, text.add))):
            text.flush()
        return marker

    def _head(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        return self._reader.match(pattern, lambda head: head["name"] in self._shape.tools)

    def _read_calls(self, head: regex.Match[str] | None) -> Reading[None]:
        form = self._shape.tool_format
        assert form is not None
        while head:
            (digest := self._id_seed.copy()).update(str(self._calls).encode())
            call = ToolCall(self._calls, f"call_{digest.hexdigest()[:24]}", head["name"])
            self._delta.tool_calls.append(call)
            self._calls, self.made_whole_calls = self._calls + 1, False
            kinds = self._shape.tools[head["name"]]
            if not (yield from read_arguments(self._reader, form.arguments, kinds, self._add_json)):
                return
            self.made_whole_calls = True
            head = yield from self._head(_patterns(form).next)
        self.closed_calls = bool((yield from self._reader.match(_patterns(form).end)))

    def _add_text(self, text: str) -> None:
        self._delta.text += text

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_json(self, text: str) -> None:
        if calls := self._delta.tool_calls:
            calls[-1].arguments += text
        elif text:
            calls.append(ToolCall(self._calls - 1, arguments=text))
