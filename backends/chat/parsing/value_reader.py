"""Turns values, in any notation, into JSON as they arrive.

Each reading function returns whether it has read its part to the end.
"""

from __future__ import annotations

import json
import re

from backends.chat.formats.notation import CONSTANTS, PYTHON, Notation
from backends.chat.parsing.reader import Reader, Reading, Write

JSON_OF_WORD = {word: name for name, words in CONSTANTS.items() for word in words}
WORD = re.compile(r"[A-Za-z0-9+.-]*")
_CLOSERS = {"{": "}", "[": "]"}


def in_quotes(text: str) -> str:
    """Return a text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_object(reader: Reader, notation: Notation, write: Write) -> Reading[bool]:
    yield from reader.span()
    if (yield from reader.peek()) != "{":
        return False
    return (yield from read_value(reader, notation, write))


def read_keywords(reader: Reader, write: Write) -> Reading[bool]:
    """Read arguments such as `(a=1, b="c")`, and write them as an object."""
    if not (yield from reader.take("(")):
        return False
    write("{")
    yield from reader.span()
    punctuation = yield from reader.take(")")
    while punctuation != ")":
        if punctuation == ",":
            write(", ")
        yield from reader.span()
        if not (yield from _raw_string(reader, "=", write)):
            return False
        write(": ")
        if not (yield from read_value(reader, PYTHON, write)):
            return False
        yield from reader.span()
        punctuation = yield from reader.take(",", ")")
        if not punctuation:
            return False
    write("}")
    return True


def read_value(reader: Reader, notation: Notation, write: Write) -> Reading[bool]:
    """Read one value of any depth."""
    # A loop, because each chunk of text would pass through every level of a recursion.
    closers: list[str] = []
    while True:
        is_in_object = closers[-1:] == ["}"]
        if is_in_object and not (yield from _key(reader, notation, write)):
            return False
        yield from reader.span()
        opener = yield from reader.take(*_CLOSERS)
        if opener:
            write(opener)
            closers.append(_CLOSERS[opener])
            yield from reader.span()
            if (yield from reader.peek()) != closers[-1]:
                continue
        elif not (yield from _scalar(reader, notation, write)):
            return False
        # A value has ended. Close containers until a comma announces the next value.
        while closers:
            yield from reader.span()
            punctuation = yield from reader.take(",", closers[-1])
            if not punctuation:
                return False
            if punctuation == ",":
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
    quotes = ('"', "'") if notation.is_python else ('"',)
    quote = yield from reader.take(*quotes)
    if quote:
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
    while True:
        stop = yield from reader.until((quote, "\\"), lambda text: write(in_quotes(text)))
        if stop is None:
            return False
        if stop == quote:
            write('"')
            return True
        # JSON has Python's escapes, except for that of a single quote.
        letter = yield from reader.character()
        write(letter if letter == "'" else "\\" + letter)
