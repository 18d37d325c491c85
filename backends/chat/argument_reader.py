"""Turns a call's arguments, in any notation, into JSON as they arrive. Each function tells
whether it read its part to the end."""

from __future__ import annotations

import contextlib
import json
import re

from backends.chat.notation import CONSTANTS, JSON, NamedArguments, Notation
from backends.chat.reader import Reader, Reading, Write
from backends.chat.schemas import ANY, STRING, Kinds, ParameterKinds, kinds_of_value
from backends.contract.json_text import parse_json_text

_WORD = re.compile(r"[A-Za-z0-9+.-]*")
_CLOSERS = {"{": "}", "[": "]"}
_KIND_OF_OPENER = {"{": "object", "[": "array"}
_JSON_OF_WORD = {word: name for name, words in CONSTANTS.items() for word in words}
_LONGEST_CONSTANT = max(map(len, _JSON_OF_WORD))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_arguments(
    reader: Reader, named: NamedArguments | None, kinds: ParameterKinds, write: Write
) -> Reading[bool]:
    if named is None:
        yield from reader.span()
        return (yield from reader.peek()) == "{" and (yield from _value(reader, JSON, write))
    if (yield from reader.take(named.open)) is None:
        return False
    write("{")
    separator = ""
    while not (yield from reader.take(named.close)):
        if separator and named.between:
            yield from reader.take(named.between.strip())
            yield from reader.span()
        key: list[str] = []
        if (yield from reader.take(named.before_key)) is None:
            return False
        if not (key_end := (yield from reader.until(named.key_ends, key.append))):
            return False
        name = "".join(key)
        write(f'{separator}"{_escaped(name)}": ')
        if named.after_key_of_string:
            flagged = STRING if key_end == named.after_key_of_string else ANY - STRING
            whole = yield from _bare_value(reader, named, flagged, write)
        elif named.after_value:
            whole = yield from _bare_value(reader, named, kinds.of(name), write)
        else:
            whole = yield from _value(reader, named.values, write)
        if not whole:
            return False
        separator = ", "
    write("}")
    return True


def _bare_value(reader: Reader, named: NamedArguments, kinds: Kinds, write: Write) -> Reading[bool]:
    opened = _KIND_OF_OPENER.get((yield from reader.peek()))
    if "string" not in kinds or (opened in kinds and kinds != ANY):
        whole = yield from _value(reader, named.values, write)
        return whole and bool((yield from reader.take(named.after_value)))
    held: list[str] = []
    is_text, may_be_long = False, bool(kinds - {"string", "null", "boolean"})

    def start_text() -> None:
        nonlocal is_text
        is_text = True
        write('"' + _escaped("".join(held)))

    def add(text: str) -> None:
        if is_text:
            write(_escaped(text))
            return
        held.append(text)
        if not may_be_long and len("".join(held)) > _LONGEST_CONSTANT:
            start_text()

    whole = bool((yield from reader.until((named.after_value,), add)))
    if not is_text:
        if whole and (other := _other_than_text("".join(held), kinds)):
            write(other)
            return True
        start_text()
    write('"' * whole)
    return whole


def _other_than_text(text: str, kinds: Kinds) -> str | None:
    """The text as JSON, if it spells a value of one of the kinds that is no string."""
    text = _JSON_OF_WORD.get(text, text)
    with contextlib.suppress(ValueError):
        value = parse_json_text(text)
        json.dumps(value, allow_nan=False)
        if text == text.strip() and kinds_of_value(value) & kinds - {"string"}:
            return text
    return None


def _value(reader: Reader, notation: Notation, write: Write) -> Reading[bool]:
    # A loop, because each piece of text would pass through every level of a recursion.
    closers: list[str] = []
    while True:
        if closers[-1:] == ["}"] and not (yield from _key(reader, notation, write)):
            return False
        yield from reader.span()
        if opener := (yield from reader.take(*_CLOSERS)):
            write(opener)
            closers.append(_CLOSERS[opener])
            yield from reader.span()
            if (yield from reader.peek()) != closers[-1]:
                continue
        elif not (yield from _scalar(reader, notation, write)):
            return False
        while closers:
            yield from reader.span()
            if not (step := (yield from reader.take(",", closers[-1]))):
                return False
            if step == ",":
                write(", ")
                break
            write(closers.pop())
        else:
            return True


def _key(reader: Reader, notation: Notation, write: Write) -> Reading[bool]:
    yield from reader.span()
    if notation.raw_quote:
        whole = yield from _raw_string(reader, ":", write)
    else:
        whole = yield from _scalar(reader, notation, write)
        yield from reader.span()
        whole = whole and bool((yield from reader.take(":")))
    write(": " * whole)
    return whole


def _scalar(reader: Reader, notation: Notation, write: Write) -> Reading[bool]:
    if notation.raw_quote and (yield from reader.take(notation.raw_quote)):
        return (yield from _raw_string(reader, notation.raw_quote, write))
    if quote := (yield from reader.take('"', "'" if notation.is_python else '"')):
        return (yield from _quoted_string(reader, quote, write))
    word = yield from reader.span(_WORD)
    write(_JSON_OF_WORD.get(word, word))
    return bool(word)


def _raw_string(reader: Reader, end: str, write: Write) -> Reading[bool]:
    write('"')
    whole = bool((yield from reader.until((end,), lambda text: write(_escaped(text)))))
    write('"' * whole)
    return whole


def _quoted_string(reader: Reader, quote: str, write: Write) -> Reading[bool]:
    write('"')
    while (
        stop := (yield from reader.until((quote, "\\"), lambda text: write(_escaped(text))))
    ) == "\\":
        letter = yield from reader.character()
        write(letter if letter == "'" else "\\" + letter)
    write('"' if stop else "")
    return bool(stop)
