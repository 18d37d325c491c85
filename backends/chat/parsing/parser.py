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
    """Holds whitespace back until other text follows, since it goes with a marker that does."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._spaces: list[str] = []

    def add(self, text: str) -> None:
        if solid := text.rstrip():
            self.flush()
            self._write(solid)
        self._spaces.append(text[len(solid) :])

    def flush(self) -> None:
        self._write(self.take())

    def take(self) -> str:
        spaces = "".join(self._spaces)
        self._spaces.clear()
        return spaces


class ReplyParser:
    def __init__(self, shape: ReplyShape, id_seed: bytes = b"") -> None:
        """Call ids derive from `id_seed`, so that a repeated request repeats them."""
        self._shape = shape
        self._id_seed = hashlib.sha256(id_seed)
        self._reader = Reader()
        self._delta = Delta()
        self._call_count = 0
        self._calls: ToolCallReader | None = None
        if form := shape.tool_format:
            self._calls = ToolCallReader(
                self._reader, form, shape.tools, self._start_call, self._add_arguments
            )
        self._triggers = self._calls.triggers if self._calls else ()
        # The one after which calls are being read.
        self._trigger = ""
        self._reading = self._read() if shape.reasoning_format or shape.tool_format else None
        self._thought = _Trimmed(self._add_reasoning)
        self.is_reasoning = shape.reasoning is ReasoningState.OPEN
        # The end of the open thought, if that reads as calls so far.
        self.draft: TentativeToolCalls | None = None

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
        """Whether a marker that has come may yet turn out to be part of the text."""
        if self._call_count:
            return False
        return self.draft is not None or marker in self._trigger + self.undecided

    def push(self, text: str, delta: Delta, *, last: bool = False, is_cut: bool = False) -> None:
        """Add to `delta` whatever has become certain. The `last` text `is_cut` if the model would
        have gone on."""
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
        """Read thoughts and answers up to the end, or to the end of the calls."""
        reader, thought, form = self._reader, self._shape.reasoning_format, self._shape.tool_format
        is_answering = is_framed = bool(self._shape.answer_so_far)
        has_thought = has_answered = False
        while True:
            if self.is_reasoning:
                has_thought = True
                if not (yield from self._read_thought()):
                    return
            space = ""
            if not is_answering:
                space = yield from reader.span()
                if thought and (yield from reader.take(thought.open)):
                    self.is_reasoning = True
                    continue
                if self._calls and form and form.bare and (yield from self._calls.read_bare()):
                    return
                if thought and (has_thought or thought.framing != "after_thought"):
                    is_framed = bool((yield from reader.take(*thought.answer_opens)))
                if has_thought or is_framed or has_answered:
                    space = ""
            if not (yield from self._read_answer(space, is_framed, at_start=not is_answering)):
                return
            # After a thought that interrupted it, the answer simply goes on.
            is_answering = self.is_reasoning
            has_answered = True

    def _read_thought(self) -> Reading[bool]:
        """Tells whether the thought was closed."""
        assert self._shape.reasoning_format is not None
        close = self._shape.reasoning_format.close
        yield from self._reader.span()
        while marker := (yield from self._reader.until((close, *self._triggers), self._think)):
            if marker == close:
                self._drop_draft()
                self._thought.take()
                self.is_reasoning = False
                return True
            if self.draft:
                self._think(marker)
            else:
                assert self._shape.tool_format is not None
                self.draft = TentativeToolCalls(marker, self._shape.tool_format, self._shape.tools)
        if self._calls and self.draft and not self._reader.is_cut and self.draft.finish():
            self._reader.feed("".join(self.draft.pieces), last=True)
            yield from self._calls.read_after(self.draft.trigger)
        else:
            self._drop_draft()
            self._thought.flush()
        return False

    def _think(self, text: str) -> None:
        if self.draft is None:
            self._thought.add(text)
            return
        self.draft.add(text)
        if self.draft.has_failed:
            self._drop_draft()

    def _drop_draft(self) -> None:
        if self.draft:
            self._thought.add(self.draft.text)
        self.draft = None

    def _read_answer(self, space: str, is_framed: bool, *, at_start: bool) -> Reading[bool]:
        """Tells whether another message may follow. `space` came before the answer."""
        shape, thought = self._shape, self._shape.reasoning_format
        ends = []
        if thought and thought.answer_close and (is_framed or not thought.answer_opens):
            ends.append(thought.answer_close)
        if thought and thought.interrupts and not shape.is_constrained:
            ends.append(thought.open)
        triggers = self._triggers
        if shape.is_constrained:
            # The grammar has calls only in the answer's place.
            trigger = (yield from self._reader.take(*triggers)) if at_start else None
            if trigger and (yield from self._read_calls(trigger)):
                return False
            space += trigger or ""
            triggers = ()
        if not ends and not triggers:
            self._add_text(space)
            yield from self._reader.until((), self._add_text)
            return False
        text = _Trimmed(self._add_text)
        text.add(space)
        while marker := (yield from self._reader.until((*ends, *triggers), text.add)):
            if marker in ends:
                self.is_reasoning = thought is not None and marker == thought.open
                if self.is_reasoning:
                    text.flush()
                return True
            if (yield from self._read_calls(marker)):
                return False
            text.add(marker)
        text.flush()
        return False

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
        if calls := self._delta.tool_calls:
            calls[-1].arguments += text
        elif text:
            calls.append(ToolCall(self._call_count - 1, arguments=text))
