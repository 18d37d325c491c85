"""Writes a tool's schema as a grammar in a notation other than JSON. Numbers and quoted strings
are still llguidance's to check."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from backends.chat.lark import ANYTHING, JSON_LAYOUT, either, literal
from backends.chat.notation import CONSTANTS, NamedArguments
from backends.chat.schemas import (
    ANY,
    STRING,
    Kinds,
    Options,
    ParameterKinds,
    Schema,
    TangledSchemaError,
    kinds_of,
    kinds_of_value,
    member,
    other_members,
)

_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OF_STRINGS = ("minLength", "maxLength", "pattern", "format")
_NOT_OF_OBJECTS = ("patternProperties", "minProperties", "maxProperties")
_BARE_KEY = r"/[^\s\x00-\x1f<>=:,(){}\[\]\x22']+/"
_QUOTED_KEY = r'/"[^"\\\x00-\x1f]*"/'
_SINGLE_QUOTED = r"""/'([^'\\]|\\[\\'"nrt])*'/"""
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-][0-2][0-9]:[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class ArgumentGrammar:
    """`lark` is the grammar, and `relaxed` the keywords that it does not enforce."""

    def __init__(self, named: NamedArguments, schema: Schema, kinds: ParameterKinds) -> None:
        self._named, self._notation, self._kinds = named, named.values, kinds
        self._options, self._rules = Options(schema), list[str]()
        self._known: dict[str, str] = {}
        self.relaxed: set[str] = set()
        options = [each for each in self._options.of(schema) if "object" in kinds_of(each)]
        listed = either(
            self._members(option, self._argument, _separator(named.between)) for option in options
        )
        start = f"start: {literal(named.open)} {listed} {literal(named.close)}"
        self.lark = "\n".join([start, *self._rules])

    def _rule(self, body: str, name: str = "part", flags: str = "") -> str:
        if (key := f"{name}{flags}:{body}") not in self._known:
            self._known[key] = name = f"{name}{len(self._known)}"
            self._rules.append(f"{name}{flags}: {body}")
        return self._known[key]

    def _members(
        self, option: Schema, pair: Callable[[str | None, Any, Schema], str], comma: str
    ) -> str:
        """In the schema's order, and then those that it does not name."""
        self.relaxed.update(option.keys() & _NOT_OF_OBJECTS)
        required = dict.fromkeys(option.get("required", ()))
        first = rest = '""'
        if self._options.of(others := other_members(option)):
            other = self._rule(pair(None, others, option))
            rest = self._rule(f"({comma} {other})*")
            first = self._rule(f"({other} {rest})?")
        for name in reversed(self._notation.ordered(option.get("properties", {}) | required)):
            if not self._options.of(schema := member(option, name)):
                continue
            item = self._rule(pair(name, schema, option))
            first = self._rule(f"{item} {rest}" + ("" if name in required else f" | {first}"))
            rest = self._rule(f"({comma} {item}){'' if name in required else '?'} {rest}")
        return first

    def _argument(self, name: str | None, schema: Any, option: Schema) -> str:
        named = self._named
        if name is None:
            key = _except(_BARE_KEY, [*option.get("properties", ()), *self._kinds.named])
        elif name.startswith(named.close) or any(end in name for end in named.key_ends):
            raise TangledSchemaError("properties")
        else:
            key = literal(name)

        def opening(end: str) -> str:
            return self._rule(f"{literal(named.before_key)} {key} {literal(end)}", "KEY")

        if not named.after_value:
            return f"{opening(named.after_key)} {self._value(schema)}"
        if not named.after_key_of_string:
            kinds = self._kinds.others if name is None else self._kinds.of(name)
            return f"{opening(named.after_key)} {self._bare_value(schema, kinds)}"
        given = frozenset().union(*map(kinds_of, self._options.of(schema)))
        flagged = {named.after_key: given - STRING, named.after_key_of_string: given & STRING}
        return either(
            f"{opening(end)} {self._bare_value(schema, kinds)}"
            for end, kinds in flagged.items()
            if kinds
        )

    def _bare_value(self, schema: Any, kinds: Kinds) -> str:
        """The parser goes by `kinds`: it takes what opens an object or an array for one."""
        end = self._named.after_value
        if kinds == ANY:
            return self._raw_string("", {}, end)
        openers = [each for each, kind in (("{", "object"), ("[", "array")) if kind in kinds]
        written = []
        for option in self._options.of(schema):
            if "string" in (allowed := kinds_of(option) & kinds):
                written.append(self._raw_string("", option, end, openers))
            if others := allowed - {"string"}:
                written.append(f"{self._typed(option, others)} {literal(end)}")
        return either(written)

    def _value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._known:
            # Named first, since a schema may contain itself.
            self._known[key] = name = f"value{len(self._known)}"
            options = self._options.of(schema)
            body = either(self._typed(option, kinds_of(option)) for option in options)
            self._rules.append(f"{name}: {body}")
        return self._known[key]

    def _typed(self, option: Schema, kinds: Kinds) -> str:
        if "enum" in option:
            values = [each for each in option["enum"] if kinds_of_value(each) & kinds]
            return self._rule(either(map(self._spellings, values)), "CHOICE")
        written = [self._spellings(None)] if "null" in kinds else []
        written += map(self._spellings, (True, False) if "boolean" in kinds else ())
        if numeric := kinds & {"number", "integer"}:
            written.append(self._json(max(numeric), option, _OF_NUMBERS))
        for kind, write in (("string", self._string), ("array", self._array)):
            written += [write(option)] if kind in kinds else []
        if "object" in kinds:
            written.append(f'"{{" {self._members(option, self._pair, self._comma)} "}}"')
        return either(written)

    @property
    def _comma(self) -> str:
        return _separator("," + self._notation.space)

    def _spellings(self, value: Any) -> str:
        spellings = {self._notation.write(value), *CONSTANTS.get(json.dumps(value), ())}
        if self._notation.is_python and isinstance(value, str) and not {"'", "\\"} & set(value):
            spellings.add(f"'{value}'")
        return either(map(literal, sorted(spellings)))

    def _pair(self, name: str | None, schema: Any, option: Schema) -> str:
        notation = self._notation
        if name is None:
            taken = list(map(notation.key, option.get("properties", ())))
            key = _except(_BARE_KEY if notation.raw_quote else _QUOTED_KEY, taken)
        elif notation.raw_quote and (":" in name or name.startswith("}")):
            raise TangledSchemaError("properties")
        else:
            key = literal(name) if notation.raw_quote else self._spellings(name)
        opening = self._rule(f"{key} {_separator(':' + notation.space)}", "KEY")
        return f"{opening} {self._value(schema)}"

    def _array(self, option: Schema) -> str:
        items, least = option.get("items", True), option.get("minItems", 0)
        most = option.get("maxItems")
        leading = (option.get("prefixItems") or [items])[:most]
        leading = [each for each in leading if self._options.of(each)]
        body = ""
        if self._options.of(items) and (most is None or most > len(leading)):
            counts = f"{max(0, least - len(leading))},{'' if most is None else most - len(leading)}"
            body = f"({self._comma} {self._value(items)}){{{counts}}}"
        for index in reversed(range(len(leading))):
            item = f"{self._comma if index else ''} {self._value(leading[index])} {body}"
            body = self._rule(f"({item}){'' if index < least else '?'}")
        return f'"[" {body} "]"'

    def _json(self, kind: str, option: Schema, keywords: tuple[str, ...]) -> str:
        schema = {key: option[key] for key in keywords if key in option}
        return self._rule("%json " + json.dumps(schema | {"type": kind, "x-guidance": JSON_LAYOUT}))

    def _string(self, option: Schema) -> str:
        if quote := self._notation.raw_quote:
            return self._raw_string(quote, option, quote)
        quoted = self._json("string", option, _OF_STRINGS)
        is_free = not option.keys() & _OF_STRINGS
        return f"{quoted} | {_SINGLE_QUOTED}" if self._notation.is_python and is_free else quoted

    def _raw_string(
        self, start: str, option: Schema, end: str, barred_starts: list[str] | None = None
    ) -> str:
        tests = []
        if "enum" in option:
            tests.append(either(literal(each) for each in option["enum"] if isinstance(each, str)))
        if option.keys() & {"minLength", "maxLength"}:
            tests.append(f"/(?s:.{{{option.get('minLength', 0)},{option.get('maxLength', '')}}})/")
        if "pattern" in option:
            tests.append(_searched(option["pattern"]))
        if option.get("format") in _FORMATS:
            tests.append(f"/{_FORMATS[option['format']]}/")
        elif "format" in option:
            self.relaxed.add("format")
        if barred_starts:
            tests += [ANYTHING, f"~({either(map(literal, barred_starts))} {ANYTHING})"]
        if tests and "enum" not in option:
            tests.append(f"~({ANYTHING} {literal(end)} {ANYTHING})")
        text = self._rule(" & ".join(tests) or ANYTHING, "TEXT")
        return f"{literal(start)} {self._rule(f'{text} {literal(end)}', flags='[lazy]')}"


def _separator(text: str) -> str:
    """Its space is optional."""
    return f"/{text.strip()} ?/" if text.endswith(" ") else literal(text)


def _except(pattern: str, taken: list[str]) -> str:
    return f"({pattern} & ~{either(map(literal, taken))})" if taken else pattern


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = regex_to_lark(pattern[starts : len(pattern) - ends], "dw")
    return f"({'' if starts else ANYTHING} /({inner})/ {'' if ends else ANYTHING})"
