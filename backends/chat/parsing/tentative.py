"""Tool calls inside reasoning, which count only if the reply ends with them and never closes it."""

from __future__ import annotations

from collections.abc import Mapping

from backends.chat.formats.tool_format import ToolFormat
from backends.chat.parsing.parameters import Parameters
from backends.chat.parsing.reader import Reader, Reading, discard
from backends.chat.parsing.tool_call_reader import ToolCallReader


class TentativeToolCalls:
    """Holds reasoning text, from a trigger on, for as long as it reads as tool calls."""

    def __init__(
        self, trigger: str, tool_format: ToolFormat, tools: Mapping[str, Parameters]
    ) -> None:
        self.trigger = trigger
        # The text after the trigger.
        self.chunks: list[str] = []
        self.has_failed = False
        self._reader = Reader()
        # The calls are read again if they turn out to be real.
        self._calls = ToolCallReader(self._reader, tool_format, tools, discard, discard)
        self._reading = self._read()

    @property
    def text(self) -> str:
        return self.trigger + "".join(self.chunks)

    def add(self, text: str) -> None:
        self.chunks.append(text)
        self._reader.feed(text, last=False)
        next(self._reading, None)

    def finish(self) -> bool:
        """End the text, and tell whether it is whole tool calls and nothing else."""
        self._reader.feed("", last=True)
        next(self._reading, None)
        return not self.has_failed

    def _read(self) -> Reading[None]:
        yield from self._calls.read_after(self.trigger)
        if not self._calls.are_closed:
            self.has_failed = True
            return
        yield from self._reader.span()
        following = yield from self._reader.peek()
        self.has_failed = bool(following)
