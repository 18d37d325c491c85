"""Turns arguments that each stand between tags into JSON as they arrive."""

from __future__ import annotations

import functools
import json
from typing import NamedTuple

import regex

from backends.chat.formats.notation import Tags
from backends.chat.formats.patterns import GAP, escaped, one_of
from backends.chat.formats.tool_format import ToolFormat
from backends.chat.parsing.parameters import NO_TEXT, TEXT, Parameter, Parameters
from backends.chat.parsing.reader import Reader, Reading, Write, discard
from backends.chat.parsing.value_reader import JSON_OF_WORD, WORD, in_quotes, read_value
from backends.chat.schemas import CONTAINERS, STRING, fits
from backends.contract.json_text import parse_json_text

_TYPE_OF_OPENER = {"{": "object", "[": "array"}


class TagPatterns(NamedTuple):
    """The patterns that find a format's tags.

    In the first two, the group `next` or `close` is the tag that the call goes on with.
    """

    first_tag: regex.Pattern[str]
    value_end: regex.Pattern[str]
    close: regex.Pattern[str]


@functools.lru_cache(256)
def tag_patterns(tool_format: ToolFormat, longest_key: int, are_all_named: bool) -> TagPatterns:
    """Compile the patterns for a format and a tool.

    `value_end` finds the end that `Tags` describes. Its group `key`, if any, must be one of the
    tool's. It may go on past the tag, to see what follows.
    """
    tags = tool_format.arguments
    assert isinstance(tags, Tags)
    before_key = f"(?P<next>{escaped(tags.before_key)})"
    close = f"(?P<close>{tags.close_pattern})"
    line_break = r"\n?" if tags.breaks_after_value else ""
    key = f"(?P<key>(?s:.{{0,{longest_key}}}?)){one_of(map(escaped, tags.key_ends))}"
    sequel = GAP + one_of([*map(escaped, tool_format.after_a_call), r"\Z"])
    any_layout = line_break + escaped(tags.closing_tag) + GAP
    usual = escaped(tags.after_value) + GAP if are_all_named else any_layout
    usual += one_of([before_key, close])
    slip = one_of([any_layout, escaped(tags.missing_tag)])
    slipped = slip + one_of([before_key + key, close + sequel])
    return TagPatterns(
        first_tag=regex.compile(GAP + one_of([before_key, close])),
        value_end=regex.compile(f"(?P<usual>{usual})|{slipped}"),
        close=regex.compile(close),
    )


class TagReader:
    """Reads the arguments of one tool call."""

    def __init__(
        self, reader: Reader, tool_format: ToolFormat, parameters: Parameters, write: Write
    ) -> None:
        assert isinstance(tool_format.arguments, Tags)
        self._reader = reader
        self._tags = tool_format.arguments
        self._parameters = parameters
        self._write = write
        longest_key = max(map(len, parameters.named), default=0)
        self._patterns = tag_patterns(tool_format, longest_key, parameters.are_all_named)

    def read(self) -> Reading[bool]:
        """Write the arguments as an object, and return whether they came to their end."""
        reader = self._reader
        tag = yield from reader.match(self._patterns.first_tag)
        if not tag:
            return False
        self._write("{")
        separator = ""
        has_more = tag["next"] is not None
        # The grammar closes a call that has one tag too many, and reopens one that ended too soon.
        while has_more and not (yield from reader.match(self._patterns.close)):
            self._write(separator)
            separator = ", "
            end = yield from self._argument()
            if not end:
                return False
            has_more = end["next"] is not None
            if not has_more and end["usual"]:
                has_more = bool((yield from reader.take(self._tags.before_key)))
        self._write("}")
        return True

    def _argument(self) -> Reading[regex.Match[str] | None]:
        """Read a key and its value, and return the match of the tags after them."""
        tags = self._tags
        chunks: list[str] = []
        key_end = yield from self._reader.until(tags.key_ends, chunks.append)
        if not key_end:
            return None
        if tags.breaks_before_value:
            yield from self._reader.take("\n")
        name = "".join(chunks)
        self._write(f'"{in_quotes(name)}": ')
        if tags.after_key_of_string:
            parameter = TEXT if key_end == tags.after_key_of_string else NO_TEXT
        else:
            parameter = self._parameters.get(name)
        if (yield from self._is_text(parameter)):
            text = _BareText(parameter, self._write)
            end = yield from self._until_end(text.add)
            text.finish(is_whole=end is not None)
            return end
        if not (yield from read_value(self._reader, tags.values, self._write)):
            return None
        return (yield from self._until_end(discard))

    def _is_text(self, parameter: Parameter) -> Reading[bool]:
        """Tell whether the next value stands bare, rather than in the format's notation."""
        if "string" not in parameter.types:
            return False
        for opening in parameter.openings.values():
            if (yield from self._reader.comes_next(regex.compile(opening))):
                return False
        return True

    def _until_end(self, write: Write) -> Reading[regex.Match[str] | None]:
        def is_end(match: regex.Match[str]) -> bool:
            return match["key"] is None or match["key"] in self._parameters.named

        end = yield from self._reader.search(self._patterns.value_end, write, is_end)
        if end:
            # The match may have looked past the tag.
            tag = "next" if end["next"] else "close"
            self._reader.skip(end.end(tag) - end.start())
        return end


class _BareText:
    """Writes a text as a string, unless it spells another value that its parameter allows.

    The text is held back only for as long as it may turn out to be such a value.
    """

    def __init__(self, parameter: Parameter, write: Write) -> None:
        self._parameter = parameter
        self._write = write
        self._held: list[str] = []
        self._is_string = False
        if parameter.types == STRING:
            self._start_string()

    def add(self, text: str) -> None:
        if self._is_string:
            self._write(in_quotes(text))
        elif text:
            self._held.append(text)
            opened = _TYPE_OF_OPENER.get(self._held[0][0])
            if opened not in self._parameter.free_containers and not WORD.fullmatch(text):
                self._start_string()

    def finish(self, *, is_whole: bool) -> None:
        if not self._is_string:
            text = "".join(self._held)
            text = JSON_OF_WORD.get(text, text)
            if is_whole and self._is_other_value(text):
                self._write(text)
                return
            self._start_string()
        if is_whole:
            self._write('"')

    def _start_string(self) -> None:
        self._is_string = True
        self._write('"' + in_quotes("".join(self._held)))

    def _is_other_value(self, text: str) -> bool:
        try:
            value = parse_json_text(text)
            json.dumps(value, allow_nan=False)
        except ValueError:
            return False
        if _TYPE_OF_OPENER.get(text[0]) in CONTAINERS:
            return text == text.rstrip()
        return any(fits(option, value) for option in self._parameter.scalars)
