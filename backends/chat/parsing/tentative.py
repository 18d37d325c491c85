"""Calls inside a thought. They are drafts, unless the model ends its reply with them and never
closes the thought."""

from __future__ import annotations

from collections.abc import Mapping

from backends.chat.formats.tool_format import ToolFormat
from backends.chat.parsing.parameters import Parameters
from backends.chat.parsing.reader import Reader, Reading, discard
from backends.chat.parsing.tool_call_reader import ToolCallReader


class TentativeToolCalls:
    """Holds a thought's text, from a trigger on, for as long as it reads as calls."""

    def __init__(self, trigger: str, form: ToolFormat, tools: Mapping[str, Parameters]) -> None:
        self.trigger = trigger
        # The text after the trigger.
        self.pieces: list[str] = []
        self.has_failed = False
        self._reader = Reader()
        # The calls are read again if they turn out to be real.
        self._calls = ToolCallReader(self._reader, form, tools, discard, discard)
        self._reading = self._read()

    @property
    def text(self) -> str:
        return self.trigger + "".join(self.pieces)

    def add(self, text: str) -> None:
        self.pieces.append(text)
        self._reader.feed(text, last=False)
        next(self._reading, None)

    def finish(self) -> bool:
        """Tells whether the text is whole calls, and nothing else."""
        self._reader.feed("", last=True)
        next(self._reading, None)
        return not self.has_failed

    def _read(self) -> Reading[None]:
        yield from self._calls.read_after(self.trigger)
        if self._calls.are_closed:
            yield from self._reader.span()
        self.has_failed = not self._calls.are_closed or bool((yield from self._reader.peek()))
