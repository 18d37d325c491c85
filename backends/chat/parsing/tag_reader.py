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

_KIND_OF_OPENER = {"{": "object", "[": "array"}


class TagPatterns(NamedTuple):
    """In the first two, the group `next` or `close` is the tag that the call goes on with."""

    first_tag: regex.Pattern[str]
    value_end: regex.Pattern[str]
    close: regex.Pattern[str]


@functools.lru_cache(256)
def tag_patterns(form: ToolFormat, longest_key: int, are_all_named: bool) -> TagPatterns:
    """`value_end` finds what `Tags` describes. Its group `key`, if any, must be one of the tool's.
    It may go on past the tag, to see what follows."""
    tags = form.arguments
    assert isinstance(tags, Tags)
    before_key = f"(?P<next>{escaped(tags.before_key)})"
    close = f"(?P<close>{tags.close_pattern})"
    line_break = r"\n?" if tags.breaks_after_value else ""
    key = f"(?P<key>(?s:.{{0,{longest_key}}}?)){one_of(map(escaped, tags.key_ends))}"
    sequel = GAP + one_of([*map(escaped, form.after_a_call), r"\Z"])
    any_layout = line_break + escaped(tags.closing_tag) + GAP
    usual = escaped(tags.after_value) + GAP if are_all_named else any_layout
    usual += one_of([before_key, close])
    slip = one_of([any_layout, escaped(tags.missing_tag)])
    slipped = slip + one_of([before_key + key, close + sequel])
    sources = GAP + one_of([before_key, close]), f"(?P<usual>{usual})|{slipped}", close
    return TagPatterns(*map(regex.compile, sources))


class TagReader:
    def __init__(
        self, reader: Reader, form: ToolFormat, parameters: Parameters, write: Write
    ) -> None:
        assert isinstance(form.arguments, Tags)
        self._reader = reader
        self._tags = form.arguments
        self._parameters = parameters
        self._write = write
        longest_key = max(map(len, parameters.named), default=0)
        self._patterns = tag_patterns(form, longest_key, parameters.are_all_named)

    def read(self) -> Reading[bool]:
        """Tells whether it read the arguments to their end."""
        reader = self._reader
        if not (tag := (yield from reader.match(self._patterns.first_tag))):
            return False
        self._write("{")
        separator = ""
        has_more = tag["next"] is not None
        # The grammar closes a call that has one tag too many, and reopens one that ended too soon.
        while has_more and not (yield from reader.match(self._patterns.close)):
            self._write(separator)
            separator = ", "
            if not (end := (yield from self._argument())):
                return False
            has_more = end["next"] is not None
            if not has_more and end["usual"]:
                has_more = bool((yield from reader.take(self._tags.before_key)))
        self._write("}")
        return True

    def _argument(self) -> Reading[regex.Match[str] | None]:
        """Returns the tags after it."""
        tags = self._tags
        pieces: list[str] = []
        if not (key_end := (yield from self._reader.until(tags.key_ends, pieces.append))):
            return None
        if tags.breaks_before_value:
            yield from self._reader.take("\n")
        name = "".join(pieces)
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
        if "string" not in parameter.kinds:
            return False
        for opening in parameter.openings.values():
            if (yield from self._reader.comes_next(regex.compile(opening))):
                return False
        return True

    def _until_end(self, write: Write) -> Reading[regex.Match[str] | None]:
        def is_end(found: regex.Match[str]) -> bool:
            return found["key"] is None or found["key"] in self._parameters.named

        end = yield from self._reader.search(self._patterns.value_end, write, is_end)
        if end:
            self._reader.skip(end.end("next" if end["next"] else "close") - end.start())
        return end


class _BareText:
    """Writes a text as a string, unless it spells another value that its parameter allows. It is
    held back only for as long as it may."""

    def __init__(self, parameter: Parameter, write: Write) -> None:
        self._parameter = parameter
        self._write = write
        self._held: list[str] = []
        self._is_string = False
        if parameter.kinds == STRING:
            self._start_string()

    def add(self, text: str) -> None:
        if self._is_string:
            self._write(in_quotes(text))
        elif text:
            self._held.append(text)
            opened = _KIND_OF_OPENER.get(self._held[0][0])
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
        if _KIND_OF_OPENER.get(text[0]) in CONTAINERS:
            return text == text.rstrip()
        return any(fits(option, value) for option in self._parameter.scalars)
