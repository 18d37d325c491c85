"""Seeded random schemas, values for them, and all the ways in which a model may spell those."""

import json
import re

from backends.chat.formats.notation import BARE_KEY, Keywords, Tags

_PIECES = ["a", "Zz", "é", "ü", "🌊", " ", "\n", "\t", '"', "'", "\\", "/", "<", "&", "12", "{"]
_PIECES += ["]", ",", ":", "true", "\x7f", "</parameter>", "\n</function>\n", "<parameter=zz>"]
_NAMES = ["path", "count", "a", "ab", "type", "description", "größe", "-n", "two words", "x/y"]
_STRINGS = [
    ({"pattern": "^[a-cé/]{1,3}$"}, ["a", "é/", "bcé"]),
    ({"pattern": r"^\d+$|ü"}, ["12", "Müller", "🌊ü\n"]),
    ({"pattern": "^[^ ]+$", "maxLength": 4}, ["🌊é/\\", "a"]),
    ({"minLength": 2, "maxLength": 3}, ["🌊🌊", "a\n", 'é"\\']),
    ({"minLength": 1}, ["a", "a\n</parameter>\nb", " "]),
    ({"format": "date"}, ["2024-02-29", "2031-12-31"]),
    ({"enum": ["München", "a/b", "12", "<&>"]}, ["München", "a/b", "12", "<&>"]),
]
_NUMBERS = [
    ({"type": "integer"}, [0, -3, 1000]),
    ({"type": "integer", "minimum": 1, "exclusiveMaximum": 10}, [1, 9]),
    ({"type": "integer", "multipleOf": 5}, [0, 15]),
    ({"type": "number"}, [2.5, -1e-7, 3]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 1e-5, 2.5e-7]),
    ({"enum": [1, 2.5, None, False]}, [1, 2.5, None, False]),
]


def random_text(draw):
    return "".join(draw.choices(_PIECES, k=draw.randrange(5)))


def random_object(draw, depth=2):
    """A schema, and a function that draws values for it."""
    members = {name: _random_schema(draw, depth) for name in draw.sample(_NAMES, draw.randrange(6))}
    required = [name for name in members if draw.random() < 0.4]
    is_open = draw.random() < 0.3
    schema = {
        "type": "object",
        "properties": {name: each for name, (each, _) in members.items()},
        "required": required,
        "additionalProperties": {"type": "integer"} if is_open else False,
    }

    def value():
        names = [name for name in members if name in required or draw.random() < 0.6]
        pairs = [(name, members[name][1]()) for name in names]
        if is_open:
            pairs += [(name, 7) for name in draw.sample(["First name", "é"], draw.randrange(3))]
        return dict(draw.sample(pairs, len(pairs)))

    return schema, value


def _random_schema(draw, depth):
    kinds = ["text", "text", "string", "number", "boolean", "optional"]
    kind = draw.choice(kinds + ["array", "object", "untyped"] * (depth > 0))
    if kind == "text":
        return {"type": "string"}, lambda: random_text(draw)
    if kind == "boolean":
        return {"type": "boolean"}, lambda: draw.random() < 0.5
    if kind in ("string", "number"):
        schema, values = draw.choice(_STRINGS if kind == "string" else _NUMBERS)
        return ({"type": kind} if kind == "string" else {}) | schema, lambda: draw.choice(values)
    if kind == "optional":
        schema, value = _random_schema(draw, depth - 1)
        return {"anyOf": [schema, {"type": "null"}]}, lambda: draw.choice([None, value()])
    if kind == "array":
        items, value = _random_schema(draw, depth - 1)
        schema = {"type": "array", "items": items, "maxItems": 3}
        return schema, lambda: [value() for _ in range(draw.randrange(4))]
    schema, value = random_object(draw, depth - 1)
    if kind == "untyped":
        del schema["type"]
    return schema, value


def mutated(draw, value):
    """The value with one change, which may or may not break its schema."""
    if isinstance(value, dict) and draw.random() < 0.9:
        key = draw.choice([*value, *value, draw.choice(_NAMES)])
        if key in value and draw.random() < 0.25:
            return {name: each for name, each in value.items() if name != key}
        return value | {key: mutated(draw, value.get(key))}
    if isinstance(value, list) and value and draw.random() < 0.8:
        return draw.choice([[*value[:-1], mutated(draw, value[-1])], value * 4])
    return draw.choice([None, True, -7, 10, 0.75, 5e-1, "", "dé", "2031-02-29", [[]], {"q": []}])


class Speller:
    """Writes values with random escapes and, unless `is_fixed`, random whitespace."""

    def __init__(self, draw, *, is_fixed=False):
        self._draw = draw
        self._is_fixed = is_fixed

    def arguments(self, arguments, notation):
        if isinstance(notation, Tags):
            return self._tagged(arguments, notation)
        if isinstance(notation, Keywords):
            pairs = (f"{key}={self.value(each, python=True)}" for key, each in arguments.items())
            return "(" + self._sign(",").join(pairs) + ")"
        return self.value(arguments, raw_quote=notation.raw_quote)

    def value(self, value, **style):
        comma = self._sign(",")
        if isinstance(value, list):
            return "[" + comma.join(self.value(each, **style) for each in value) + "]"
        if isinstance(value, dict):
            pairs = [self._key(key, style) + self.value(value[key], **style) for key in value]
            return "{" + self._gap() + comma.join(pairs) + self._gap() + "}"
        if isinstance(value, str):
            return self._string(value, **style)
        return repr(value) if style.get("python") else json.dumps(value)

    def _key(self, key, style):
        if style.get("raw_quote") and re.fullmatch(BARE_KEY, key):
            return key + ":"
        return self._string(key, **style) + self._sign(":")

    def _string(self, text, raw_quote="", python=False):
        if raw_quote:
            return raw_quote + text + raw_quote
        quote = self._draw.choice("\"'") if python else '"'
        return quote + "".join(self._character(each, quote) for each in text) + quote

    def _character(self, character, quote):
        if re.fullmatch(r"[A-Za-z0-9 ,:{\]-]", character):
            return character
        units = character.encode("utf-16-be").hex(" ", 2).split()
        spellings = ["".join(f"\\u{case(each)}" for each in units) for case in (str, str.upper)]
        if character in (quote, "/"):
            spellings.append("\\" + character)
        if character != quote:
            spellings.append(json.dumps(character, ensure_ascii=False)[1:-1])
        return self._draw.choice(spellings)

    def _tagged(self, arguments, tags):
        written = [tags.open]
        for key, value in arguments.items():
            is_text = isinstance(value, str)
            opening = (is_text and tags.after_key_of_string) or tags.after_key
            text = value if is_text else self.value(value)
            is_tight = not text.endswith("\n") and self._draw.random() < 0.3
            closing = tags.after_value.strip() if is_tight else tags.after_value
            written += [tags.before_key, key, opening, text, closing]
        return "".join([*written, tags.close])

    def _gap(self):
        return "" if self._is_fixed else self._draw.choice(["", "", " ", "\n    "])

    def _sign(self, sign):
        return sign + (" " if self._is_fixed else self._gap())
