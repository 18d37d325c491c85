"""Writes a schema as a grammar, in JSON or another notation.

llguidance's own compiler fixes the order of properties, admits no escape under a pattern, and
knows only JSON. We leave to it `multipleOf`, and the formats that we lack.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from backends.chat.formats.notation import BARE_KEY, CONSTANTS, JSON, Notation
from backends.chat.formats.patterns import GAP, escaped
from backends.chat.grammars import numbers
from backends.chat.grammars.escapes import Quoting
from backends.chat.grammars.lark import (
    ANYTHING,
    NOTHING,
    Rules,
    either,
    holding,
    inline_json,
    literal,
    matching,
    without,
)
from backends.chat.grammars.members import Member, Members, in_any_order, in_order
from backends.chat.grammars.string_formats import FORMATS
from backends.chat.grammars.strings import Strings
from backends.chat.schemas import (
    CONTAINERS,
    OTHERS_WAIT,
    STRING,
    Kinds,
    Options,
    Schema,
    TangledSchemaError,
    fits,
    kinds_of,
    kinds_of_value,
    member,
    names_of,
)

RAW = Strings(quoting=None)
_OF_STRINGS = ("minLength", "maxLength", "format")


@dataclass(frozen=True)
class Key:
    """One key by its `name`, or else all that match any `pattern` and none of those barred."""

    name: str | None = None
    pattern: str | None = None
    barred_names: Sequence[str] = ()
    barred_patterns: Sequence[str] = ()

    def terminal(self, strings: Strings) -> str:
        if self.name is not None:
            return strings.exactly(self.name)
        if strings.quoting:
            # An escape must not let a key slip past its own schema.
            strings = Strings(replace(strings.quoting, every_escape=True))
        barred = [*map(strings.exactly, self.barred_names)]
        barred += map(strings.containing, self.barred_patterns)
        return without(strings.allowed_by({"pattern": filter(None, [self.pattern])}), barred)


# Writes a member from its key and its schema. None if no value fits.
WriteMember: TypeAlias = Callable[[Key, Any], Member | None]


class ValueGrammar:
    """Adds rules to `rules`. A method that returns one gives None if no value fits."""

    def __init__(
        self,
        rules: Rules,
        root: Schema,
        notation: Notation,
        problem: Callable[[Schema], str],
        *,
        is_fixed: bool = False,
    ) -> None:
        """`problem` says why llguidance refuses a schema. With `is_fixed`, a value stands on one
        line, with its properties in the schema's order."""
        self.rules = rules
        self.options = Options(root)
        # The keywords that the rules do not enforce.
        self.relaxed: set[str] = set()
        self._notation = notation
        self._problem = problem
        self._is_fixed = is_fixed
        self._of_schema: dict[str, str | None] = {}
        self._quotings = [Quoting('"', notation.is_python)]
        if notation.is_python:
            self._quotings.append(Quoting("'", is_python=True))

    def value(self, schema: Any) -> str | None:
        key = json.dumps(schema)
        if key not in self._of_schema:
            # Named first, since a schema may contain itself.
            name = self._of_schema[key] = self.rules.new_name("value")
            options = self.options.of(schema)
            ways = [way for each in options for way in self.ways(each, kinds_of(each))]
            self.rules.define(name, *ways or [NOTHING])
            if not ways:
                self._of_schema[key] = None
        return self._of_schema[key]

    def ways(self, option: Schema, kinds: Kinds) -> list[str]:
        """The alternatives for an option's values of these kinds."""
        scalars = self.plain_scalars(option, kinds)
        if "string" in kinds and "enum" in option:
            scalars += map(self._fixed_string, self.enum_values(option, STRING))
        ways = [self.rules.terminal(either(scalars))] if scalars else []
        return ways + self.other_ways(option, kinds)

    def plain_scalars(self, option: Schema, kinds: Kinds) -> list[str]:
        """Terminals for the constants, and for numbers without `multipleOf`."""
        terminals = []
        if "enum" in option:
            values = self.enum_values(option, kinds - STRING - CONTAINERS)
        else:
            values = [each for each in (None, True, False) if kinds_of_value(each) <= kinds]
            if "integer" in kinds and "multipleOf" not in option:
                bodies = numbers.terminals_for(option, _widest_number(kinds))
                terminals = list(map(self.rules.terminal, bodies))
        spellings = [spelling for value in values for spelling in self._spellings(value)]
        return [*map(literal, spellings), *terminals]

    def other_ways(self, option: Schema, kinds: Kinds) -> list[str]:
        """The alternatives for all values but plain scalars and the strings of an `enum`."""
        ways: list[str | None] = []
        if "enum" in option:
            rest = {keyword: value for keyword, value in option.items() if keyword != "enum"}
            for value in option["enum"]:
                if kinds_of_value(value) & kinds & CONTAINERS:
                    ways.append(self.value({"allOf": [_schema_of(value), rest]}))
            return [way for way in ways if way]
        if "integer" in kinds and "multipleOf" in option:
            multiples = numbers.multiples_schema(option, _widest_number(kinds))
            if not self._problem(multiples):
                ways.append(self.rules.rule(inline_json(multiples)))
        if "string" in kinds and self.has_strings(option):
            ways.append(self._string(option))
        if "array" in kinds:
            ways.append(self._array(option))
        if "object" in kinds:
            ways.append(self.object(option, "{", "}", self._key))
        return [way for way in ways if way]

    def enum_values(self, option: Schema, kinds: Kinds) -> list[Any]:
        rest = {keyword: value for keyword, value in option.items() if keyword != "enum"}
        values = (each for each in option["enum"] if kinds_of_value(each) & kinds)
        return [value for value in values if fits(rest, value)]

    def has_strings(self, option: Schema) -> bool:
        schema = _string_schema(option)
        return len(schema) == 1 or not self._problem(schema)

    def raw_text(self, option: Schema) -> str:
        """The terminal for an option's strings, where they stand unescaped."""
        if "format" in option and option["format"] not in FORMATS:
            self.relaxed.add("format")
        return self.rules.terminal(RAW.allowed_by(option))

    def object(
        self, option: Schema, opening: str, closing: str, write_key: Callable[[Key], str]
    ) -> str | None:
        """`write_key` gives the terminal for a key and what joins it to its value."""
        close = self._closing(closing)

        def write_member(key: Key, schema: Any) -> Member | None:
            if (value := self.value(schema)) is None:
                return None
            pair = f"{self.rules.terminal(write_key(key))} {value}"
            return Member(f"{pair} {self._comma}", f"{pair} {close}")

        if (members := self.members(option, write_member)) is None:
            return None
        order = in_order if self._is_fixed else in_any_order
        ways = [close] if members.may_be_empty else []
        if rule := order(self.rules, members):
            ways.append(rule)
        return f"{self._opening(opening)} {either(ways)}"

    def members(self, option: Schema, write: WriteMember) -> Members | None:
        required = set(option.get("required", ()))
        named = []
        for name in names_of(option):
            if written := write(Key(name), member(option, name)):
                named.append(replace(written, is_required=name in required))
            elif name in required:
                return None
        others = [each for key, schema in _other_keys(option) if (each := write(key, schema))]
        least = max(0, int(option.get("minProperties", 0)) - len(required))
        most = None
        if "maxProperties" in option:
            most = int(option["maxProperties"]) - len(required)
        has_too_few = not others and least > len(named) - len(required)
        if has_too_few or (most is not None and most < least):
            return None
        invites_others = option.keys() & {"additionalProperties", "patternProperties"}
        others_wait = OTHERS_WAIT in option and not invites_others
        return Members(named, others, least, most, others_wait)

    def _key(self, key: Key) -> str:
        colon = self._separator(":")
        if not (quote := self._notation.raw_quote):
            return f"{self._quoted(key.terminal)} {colon}"
        text = key.terminal(RAW)
        quoted = f"{self._raw_quoted(text, quote)} {colon}"
        if key.name is not None and not re.fullmatch(BARE_KEY, key.name):
            return quoted
        return either([f'({text} & {matching(BARE_KEY)}) ":" {matching(GAP)}', quoted])

    def _array(self, option: Schema) -> str | None:
        least = int(option.get("minItems", 0))
        most = int(option["maxItems"]) if "maxItems" in option else None
        rest = self.value(option.get("items", True))
        leading = list(map(self.value, option.get("prefixItems", ()))) or [rest]
        if None in leading:
            leading = leading[: leading.index(None)]
            rest = None
        if rest is None:
            most = len(leading) if most is None else min(most, len(leading))
        if most is not None and most < least:
            return None
        leading = leading[:most]
        body = ""
        if most is None or most > len(leading):
            fewest = max(0, least - len(leading))
            body = (
                f"({self._comma} {rest}){{{fewest},{'' if most is None else most - len(leading)}}}"
            )
        for index in reversed(range(len(leading))):
            items = f"{self._comma if index else ''} {leading[index]} {body}"
            body = self.rules.rule(items if index < least else f"({items})?")
        return f"{self._opening('[')} {body} {self._closing(']')}"

    def _string(self, option: Schema) -> str:
        if quote := self._notation.raw_quote:
            if len(_string_schema(option)) == 1:
                return self.rules.lazy_terminal(f"{literal(quote)} {ANYTHING} {literal(quote)}")
            return self.rules.terminal(self._raw_quoted(self.raw_text(option), quote))
        try:
            if option.get("format", "date") not in FORMATS:
                raise TangledSchemaError("format")
            return self.rules.terminal(self._quoted(lambda strings: strings.allowed_by(option)))
        except TangledSchemaError:
            return self.rules.rule(inline_json(_string_schema(option)))

    def _fixed_string(self, text: str) -> str:
        if not (quote := self._notation.raw_quote):
            return self._quoted(lambda strings: strings.exactly(text))
        if quote in text:
            raise TangledSchemaError("enum")
        return literal(quote + text + quote)

    def _quoted(self, write_text: Callable[[Strings], str]) -> str:
        return either(
            f"{literal(each.quote)} {write_text(Strings(each))} {literal(each.quote)}"
            for each in self._quotings
        )

    def _raw_quoted(self, text: str, quote: str) -> str:
        inside = without(text, [holding(literal(quote))])
        return f"{literal(quote)} {inside} {literal(quote)}"

    def _spellings(self, value: Any) -> list[str]:
        if "number" in kinds_of_value(value):
            return numbers.spellings_of(value)
        constant = json.dumps(value)
        return [constant] if self._is_fixed else list(CONSTANTS[constant])

    @property
    def _comma(self) -> str:
        return self._separator(",")

    def _separator(self, sign: str) -> str:
        if self._is_fixed:
            return literal(sign + JSON.space)
        return self.rules.terminal(matching(GAP + escaped(sign) + GAP))

    def _opening(self, sign: str) -> str:
        if self._is_fixed:
            return literal(sign)
        return self.rules.terminal(matching(escaped(sign) + GAP))

    def _closing(self, sign: str) -> str:
        if self._is_fixed:
            return literal(sign)
        return self.rules.terminal(matching(GAP + escaped(sign)))


def _widest_number(kinds: Kinds) -> str:
    return "number" if "number" in kinds else "integer"


def _other_keys(option: Schema) -> Iterator[tuple[Key, Any]]:
    """The keys that an option does not name, with their schemas."""
    names = names_of(option)
    patterned = option.get("patternProperties", {})
    for pattern, schema in patterned.items():
        rivals = [each for each in patterned if each != pattern]
        yield Key(None, pattern, names, rivals), schema
    yield Key(None, None, names, list(patterned)), option.get("additionalProperties", True)


def _string_schema(option: Schema) -> Schema:
    """An option's keywords for strings, as llguidance takes them."""
    schema = {keyword: option[keyword] for keyword in _OF_STRINGS if keyword in option}
    if patterns := option.get("pattern"):
        schema["allOf"] = [{"pattern": each} for each in patterns]
    return schema | {"type": "string"}


def _schema_of(value: list[Any] | dict[str, Any]) -> Schema:
    """The schema that only this value fits."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    return {
        "type": "object",
        "properties": {name: {"const": each} for name, each in value.items()},
        "required": list(value),
        "additionalProperties": False,
    }
