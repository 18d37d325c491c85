"""Reads the tool calls of a reply, from the first one's head to what closes the last."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import regex

from backends.chat.formats.notation import Keywords, Tags
from backends.chat.formats.tool_format import ToolFormat, layout_pattern
from backends.chat.parsing.parameters import Parameters
from backends.chat.parsing.reader import Reader, Reading, Write
from backends.chat.parsing.tag_reader import TagReader
from backends.chat.parsing.value_reader import read_keywords, read_object
from backends.contract.request import TOOL_NAME

_NAME = f"(?P<name>{TOOL_NAME})"


class _Trigger(NamedTuple):
    opening: regex.Pattern[str]
    head: regex.Pattern[str]


class _Patterns(NamedTuple):
    """A format's layouts, compiled."""

    # By their texts.
    triggers: dict[str, _Trigger]
    first: regex.Pattern[str]
    next: regex.Pattern[str]
    end: regex.Pattern[str]


@functools.cache
def _patterns(tool_format: ToolFormat) -> _Patterns:
    triggers = {}
    for trigger in tool_format.triggers(_NAME):
        head = regex.compile(layout_pattern(trigger.heads, _NAME))
        triggers[trigger.text] = _Trigger(regex.compile(trigger.opening), head)
    tail = layout_pattern(tool_format.tails)
    joint = layout_pattern(tool_format.joints) if tool_format.joints else "(?!)"
    return _Patterns(
        triggers,
        first=regex.compile(layout_pattern(tool_format.first_heads, _NAME)),
        next=regex.compile(tail + joint + layout_pattern(tool_format.heads, _NAME)),
        end=regex.compile(tail + layout_pattern([tool_format.after])),
    )


class ToolCallReader:
    """Passes each call's name to `start_call`, and then its arguments as JSON to `write`."""

    def __init__(
        self,
        reader: Reader,
        tool_format: ToolFormat,
        tools: Mapping[str, Parameters],
        start_call: Callable[[str], None],
        write: Write,
    ) -> None:
        self._reader = reader
        self._tool_format = tool_format
        self._tools = tools
        self._start_call = start_call
        self._write = write
        self._patterns = _patterns(tool_format)
        self.triggers = tuple(self._patterns.triggers)
        # Whether there are calls, and the last one's arguments have ended.
        self.are_whole = False
        # Whether the format's closing text followed the last call.
        self.are_closed = False

    @property
    def is_between_calls(self) -> bool:
        """Whether the calls so far are closed, and no whole trigger has followed them yet."""
        if not self.are_whole:
            return False
        unread = self._reader.unread
        end = self._patterns.end.match(unread)
        if not end:
            return False
        rest = unread[end.end() :].lstrip()
        return any(trigger.startswith(rest) and trigger != rest for trigger in self.triggers)

    def read_after(self, trigger: str) -> Reading[bool]:
        """Read the calls after a trigger. Return False if the model merely spoke of it."""
        opening, head = self._patterns.triggers[trigger]
        if not (yield from self._reader.comes_next(opening, self._names_a_tool)):
            return False
        first_head = yield from self._reader.match(head, self._names_a_tool)
        yield from self._read(first_head)
        return True

    def read_bare(self) -> Reading[bool]:
        """Read calls that have no trigger. Return False unless a call's head comes next."""
        head = yield from self._reader.match(self._patterns.first, self._names_a_tool)
        yield from self._read(head)
        return head is not None

    def _names_a_tool(self, match: regex.Match[str]) -> bool:
        name = match.groupdict().get("name")
        return name is None or name in self._tools

    def _read(self, head: regex.Match[str] | None) -> Reading[None]:
        while head:
            self._start_call(head["name"])
            self.are_whole = False
            if not (yield from self._arguments(self._tools[head["name"]])):
                return
            self.are_whole = True
            head = yield from self._reader.match(self._patterns.next, self._names_a_tool)
        if self.are_whole:
            end = yield from self._reader.match(self._patterns.end)
            self.are_closed = end is not None

    def _arguments(self, parameters: Parameters) -> Reading[bool]:
        arguments = self._tool_format.arguments
        if isinstance(arguments, Tags):
            return TagReader(self._reader, self._tool_format, parameters, self._write).read()
        if isinstance(arguments, Keywords):
            return read_keywords(self._reader, self._write)
        return read_object(self._reader, arguments, self._write)
