"""Reads the calls of a reply, from the first one's head to what closes the last."""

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
    # By their texts.
    triggers: dict[str, _Trigger]
    first: regex.Pattern[str]
    next: regex.Pattern[str]
    end: regex.Pattern[str]


@functools.cache
def _patterns(form: ToolFormat) -> _Patterns:
    triggers = {}
    for each in form.triggers(_NAME):
        head = regex.compile(layout_pattern(each.heads, _NAME))
        triggers[each.text] = _Trigger(regex.compile(each.opening), head)
    tail = layout_pattern(form.tails)
    joint = layout_pattern(form.joints) if form.joints else "(?!)"
    return _Patterns(
        triggers,
        first=regex.compile(layout_pattern(form.first_heads, _NAME)),
        next=regex.compile(tail + joint + layout_pattern(form.heads, _NAME)),
        end=regex.compile(tail + layout_pattern([form.after])),
    )


class ToolCallReader:
    def __init__(
        self,
        reader: Reader,
        form: ToolFormat,
        tools: Mapping[str, Parameters],
        start_call: Callable[[str], None],
        write: Write,
    ) -> None:
        """`start_call` gets each call's name, and `write` then gets its arguments as JSON."""
        self._reader = reader
        self._form = form
        self._tools = tools
        self._start_call = start_call
        self._write = write
        self._patterns = _patterns(form)
        self.triggers = tuple(self._patterns.triggers)
        self.are_whole = False
        # Whether the format's closing text followed the last call.
        self.are_closed = False

    @property
    def is_between_calls(self) -> bool:
        """Whether the calls so far are closed, and no whole trigger has followed them yet."""
        unread = self._reader.unread
        if not self.are_whole or not (end := self._patterns.end.match(unread)):
            return False
        rest = unread[end.end() :].lstrip()
        return any(each.startswith(rest) and each != rest for each in self.triggers)

    def read_after(self, trigger: str) -> Reading[bool]:
        """Reads nothing, and returns False, if the model merely spoke of the trigger."""
        opening, head = self._patterns.triggers[trigger]
        if not (yield from self._reader.comes_next(opening, self._names_a_tool)):
            return False
        yield from self._read((yield from self._reader.match(head, self._names_a_tool)))
        return True

    def read_bare(self) -> Reading[bool]:
        """Reads nothing, and returns False, unless a call's head comes next."""
        head = yield from self._reader.match(self._patterns.first, self._names_a_tool)
        yield from self._read(head)
        return head is not None

    def _names_a_tool(self, found: regex.Match[str]) -> bool:
        name = found.groupdict().get("name")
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
            self.are_closed = bool((yield from self._reader.match(self._patterns.end)))

    def _arguments(self, parameters: Parameters) -> Reading[bool]:
        arguments = self._form.arguments
        if isinstance(arguments, Tags):
            return TagReader(self._reader, self._form, parameters, self._write).read()
        if isinstance(arguments, Keywords):
            return read_keywords(self._reader, self._write)
        return read_object(self._reader, arguments, self._write)
