"""Turns values, in any notation, into JSON as they arrive. Each function tells whether it read its
part to the end."""

from __future__ import annotations

import json
import re

from backends.chat.formats.notation import CONSTANTS, PYTHON, Notation
from backends.chat.parsing.reader import Reader, Reading, Write

JSON_OF_WORD = {word: name for name, words in CONSTANTS.items() for word in words}
WORD = re.compile(r"[A-Za-z0-9+.-]*")
_CLOSERS = {"{": "}", "[": "]"}


def in_quotes(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_object(reader: Reader, notation: Notation, write: Write) -> Reading[bool]:
    yield from reader.span()
    if (yield from reader.peek()) != "{":
        return False
    return (yield from read_value(reader, notation, write))


def read_keywords(reader: Reader, write: Write) -> Reading[bool]:
    if not (yield from reader.take("(")):
        return False
    write("{")
    yield from reader.span()
    step = yield from reader.take(")")
    while step != ")":
        if step == ",":
            write(", ")
        yield from reader.span()
        if not (yield from _raw_string(reader, "=", write)):
            return False
        write(": ")
        if not (yield from read_value(reader, PYTHON, write)):
            return False
        yield from reader.span()
        step = yield from reader.take(",", ")")
        if not step:
            return False
    write("}")
    return True


def read_value(reader: Reader, notation: Notation, write: Write) -> Reading[bool]:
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
    if notation.raw_quote and (yield from reader.peek()) != notation.raw_quote[0]:
        is_whole = yield from _raw_string(reader, ":", write)
    else:
        is_whole = yield from _scalar(reader, notation, write)
        yield from reader.span()
        is_whole = is_whole and bool((yield from reader.take(":")))
    if is_whole:
        write(": ")
    return is_whole


def _scalar(reader: Reader, notation: Notation, write: Write) -> Reading[bool]:
    if notation.raw_quote and (yield from reader.take(notation.raw_quote)):
        return (yield from _raw_string(reader, notation.raw_quote, write))
    if quote := (yield from reader.take('"', "'" if notation.is_python else '"')):
        return (yield from _quoted_string(reader, quote, write))
    word = yield from reader.span(WORD)
    write(JSON_OF_WORD.get(word, word))
    return bool(word)


def _raw_string(reader: Reader, end: str, write: Write) -> Reading[bool]:
    write('"')
    if not (yield from reader.until((end,), lambda text: write(in_quotes(text)))):
        return False
    write('"')
    return True


def _quoted_string(reader: Reader, quote: str, write: Write) -> Reading[bool]:
    write('"')
    while stop := (yield from reader.until((quote, "\\"), lambda text: write(in_quotes(text)))):
        if stop == quote:
            write('"')
            return True
        letter = yield from reader.character()
        write(letter if letter == "'" else "\\" + letter)
    return False
