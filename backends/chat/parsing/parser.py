"""Splits a reply into reasoning, content and tool calls as it arrives.

Streamed and plain replies both come from here, and no result depends on how the text was cut.
"""

from __future__ import annotations

import hashlib

from backends.chat.parsing.reader import Reader, Reading, Write, discard
from backends.chat.parsing.shape import ReasoningState, ReplyShape
from backends.chat.parsing.tentative import TentativeToolCalls
from backends.chat.parsing.tool_call_reader import ToolCallReader
from backends.contract.output import Delta, ToolCall


class _Trimmed:
    """Holds trailing whitespace back, since it is dropped if a marker follows."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._spaces: list[str] = []

    def add(self, text: str) -> None:
        trimmed = text.rstrip()
        if trimmed:
            self.flush()
            self._write(trimmed)
        self._spaces.append(text[len(trimmed) :])

    def flush(self) -> None:
        self._write(self.take())

    def take(self) -> str:
        """Remove and return the whitespace that is held."""
        spaces = "".join(self._spaces)
        self._spaces.clear()
        return spaces


class ReplyParser:
    """Parses one reply.

    Tool call ids derive from `id_seed`, so that a repeated request repeats them.
    """

    def __init__(self, shape: ReplyShape, id_seed: bytes = b"") -> None:
        self._shape = shape
        self._id_seed = hashlib.sha256(id_seed)
        self._reader = Reader()
        self._delta = Delta()
        self._call_count = 0
        self._calls: ToolCallReader | None = None
        if shape.tool_format:
            self._calls = ToolCallReader(
                self._reader, shape.tool_format, shape.tools, self._start_call, self._add_arguments
            )
        self._triggers = self._calls.triggers if self._calls else ()
        # The trigger after which calls are being read.
        self._trigger = ""
        self._reading = self._read() if shape.reasoning_format or shape.tool_format else None
        self._reasoning = _Trimmed(self._add_reasoning)
        self.is_reasoning = shape.reasoning is ReasoningState.OPEN
        # The end of the open reasoning, if that reads as calls so far.
        self.tentative_calls: TentativeToolCalls | None = None

    @property
    def undecided(self) -> str:
        """Text that may be the start of a marker."""
        return self._reader.unread

    @property
    def made_whole_calls(self) -> bool:
        return self._calls is not None and self._calls.are_whole

    @property
    def closed_calls(self) -> bool:
        return self._calls is not None and self._calls.are_closed

    @property
    def is_between_calls(self) -> bool:
        return self._calls is not None and self._calls.is_between_calls

    def holds(self, marker: str) -> bool:
        """Tell whether a marker that has come may yet turn out to be part of the text."""
        if self._call_count:
            return False
        return self.tentative_calls is not None or marker in self._trigger + self.undecided

    def push(self, text: str, delta: Delta, *, last: bool = False, is_cut: bool = False) -> None:
        """Take more text, and add to `delta` whatever has become certain.

        The `last` text `is_cut` if the model would have gone on.
        """
        if self._reading is None:
            delta.text += text
            return
        self._delta = delta
        self._reader.feed(text, last=last, is_cut=is_cut)
        next(self._reading, None)

    def _read(self) -> Reading[None]:
        yield from self._read_messages()
        # Nothing counts after the calls.
        yield from self._reader.until((), discard)

    def _read_messages(self) -> Reading[None]:
        """Read reasoning and answers up to the end of the text, or of the tool calls."""
        reader = self._reader
        reasoning_format = self._shape.reasoning_format
        is_answering = bool(self._shape.answer_so_far)
        # Whether the answer has an opening tag of its own.
        is_framed = is_answering
        has_reasoned = False
        has_answered = False
        while True:
            if self.is_reasoning:
                has_reasoned = True
                if not (yield from self._read_reasoning()):
                    return
            space = ""
            if not is_answering:
                space = yield from reader.span()
                if reasoning_format and (yield from reader.take(reasoning_format.open)):
                    self.is_reasoning = True
                    continue
                if (yield from self._read_bare_calls()):
                    return
                if reasoning_format and (
                    has_reasoned or reasoning_format.framing != "after_reasoning"
                ):
                    opening = yield from reader.take(*reasoning_format.answer_opens)
                    is_framed = bool(opening)
                if has_reasoned or is_framed or has_answered:
                    space = ""
            if not (yield from self._read_answer(space, is_framed, at_start=not is_answering)):
                return
            # After reasoning that interrupted it, the answer simply goes on.
            is_answering = self.is_reasoning
            has_answered = True

    def _read_bare_calls(self) -> Reading[bool]:
        """Read tool calls that have no marker, and return whether there were any."""
        tool_format = self._shape.tool_format
        if not (self._calls and tool_format and tool_format.bare):
            return False
        return (yield from self._calls.read_bare())

    def _read_reasoning(self) -> Reading[bool]:
        """Read reasoning, and return whether its closing tag came."""
        shape = self._shape
        assert shape.reasoning_format is not None
        close = shape.reasoning_format.close
        yield from self._reader.span()
        while True:
            marker = yield from self._reader.until((close, *self._triggers), self._write_reasoning)
            if not marker:
                yield from self._end_inside_reasoning()
                return False
            if marker == close:
                self._drop_tentative_calls()
                self._reasoning.take()
                self.is_reasoning = False
                return True
            if self.tentative_calls:
                self._write_reasoning(marker)
            else:
                assert shape.tool_format is not None
                self.tentative_calls = TentativeToolCalls(marker, shape.tool_format, shape.tools)

    def _end_inside_reasoning(self) -> Reading[None]:
        """End a reply whose reasoning is still open. Whole tool calls at its end then count."""
        tentative = self.tentative_calls
        if self._calls and tentative and not self._reader.is_cut and tentative.finish():
            self._reader.feed("".join(tentative.chunks), last=True)
            yield from self._calls.read_after(tentative.trigger)
        else:
            self._drop_tentative_calls()
            self._reasoning.flush()

    def _write_reasoning(self, text: str) -> None:
        if self.tentative_calls is None:
            self._reasoning.add(text)
            return
        self.tentative_calls.add(text)
        if self.tentative_calls.has_failed:
            self._drop_tentative_calls()

    def _drop_tentative_calls(self) -> None:
        """Pass on as reasoning what looked like tool calls."""
        if self.tentative_calls:
            self._reasoning.add(self.tentative_calls.text)
        self.tentative_calls = None

    def _read_answer(self, space: str, is_framed: bool, *, at_start: bool) -> Reading[bool]:
        """Read an answer that `space` came before. Return whether another message may follow."""
        ends = self._answer_ends(is_framed)
        triggers = self._triggers
        if self._shape.is_constrained:
            # The grammar has tool calls only in the answer's place.
            trigger = (yield from self._reader.take(*triggers)) if at_start else None
            if trigger:
                if (yield from self._read_calls(trigger)):
                    return False
                space += trigger
            triggers = ()
        if not ends and not triggers:
            self._add_text(space)
            yield from self._reader.until((), self._add_text)
            return False

        reasoning_format = self._shape.reasoning_format
        text = _Trimmed(self._add_text)
        text.add(space)
        while True:
            marker = yield from self._reader.until((*ends, *triggers), text.add)
            if not marker:
                text.flush()
                return False
            if marker in ends:
                self.is_reasoning = reasoning_format is not None and marker == reasoning_format.open
                if self.is_reasoning:
                    text.flush()
                return True
            if (yield from self._read_calls(marker)):
                return False
            text.add(marker)

    def _answer_ends(self, is_framed: bool) -> list[str]:
        """Return the tags that end or interrupt an answer."""
        reasoning_format = self._shape.reasoning_format
        if reasoning_format is None:
            return []
        ends = []
        if reasoning_format.answer_close and (is_framed or not reasoning_format.answer_opens):
            ends.append(reasoning_format.answer_close)
        if reasoning_format.interrupts and not self._shape.is_constrained:
            ends.append(reasoning_format.open)
        return ends

    def _read_calls(self, trigger: str) -> Reading[bool]:
        assert self._calls is not None
        self._trigger = trigger
        has_calls = yield from self._calls.read_after(trigger)
        self._trigger = ""
        return has_calls

    def _start_call(self, name: str) -> None:
        digest = self._id_seed.copy()
        digest.update(str(self._call_count).encode())
        call_id = f"call_{digest.hexdigest()[:24]}"
        self._delta.tool_calls.append(ToolCall(self._call_count, call_id, name))
        self._call_count += 1

    def _add_text(self, text: str) -> None:
        self._delta.text += text

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_arguments(self, text: str) -> None:
        calls = self._delta.tool_calls
        if calls:
            calls[-1].arguments += text
        elif text:
            calls.append(ToolCall(self._call_count - 1, arguments=text))
