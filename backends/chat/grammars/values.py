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
from backends.chat.grammars.string_formats import STRING_FORMATS
from backends.chat.grammars.strings import Strings
from backends.chat.schemas import (
    CONTAINERS,
    OTHERS_WAIT,
    STRING,
    JsonTypes,
    Options,
    Schema,
    UnsupportedSchemaError,
    fits,
    member,
    names_of,
    types_of,
    types_of_value,
)

RAW = Strings(quoting=None)
_OF_STRINGS = ("minLength", "maxLength", "format")


@dataclass(frozen=True)
class Key:
    """Describes an object's keys: one by `name`, or all that match `pattern` and are not barred."""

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
        patterns = [self.pattern] if self.pattern else []
        return without(strings.allowed_by({"pattern": patterns}), barred)


# Writes a member from its key and its schema. None if no value fits.
WriteMember: TypeAlias = Callable[[Key, Any], Member | None]


class ValueGrammar:
    """Adds the rules for a schema's values to `rules`.

    A method that returns a rule gives None if no value fits. `problem` says why llguidance refuses
    a schema. With `is_fixed`, a value stands on one line, with properties in the schema's order.
    """

    def __init__(
        self,
        rules: Rules,
        root: Schema,
        notation: Notation,
        problem: Callable[[Schema], str],
        *,
        is_fixed: bool = False,
    ) -> None:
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
        """Return the name of the rule for a schema's values."""
        key = json.dumps(schema)
        if key in self._of_schema:
            return self._of_schema[key]
        # Named first, since a schema may contain itself.
        name = self.rules.new_name("value")
        self._of_schema[key] = name
        alternatives = []
        for option in self.options.of(schema):
            alternatives += self.alternatives(option, types_of(option))
        if not alternatives:
            self.rules.define(name, NOTHING)
            self._of_schema[key] = None
            return None
        self.rules.define(name, *alternatives)
        return name

    def alternatives(self, option: Schema, types: JsonTypes) -> list[str]:
        """Return the alternatives for an option's values of these types."""
        scalars = self.plain_scalars(option, types)
        if "string" in types and "enum" in option:
            scalars += map(self._fixed_string, self.enum_values(option, STRING))
        alternatives = [self.rules.terminal(either(scalars))] if scalars else []
        return alternatives + self.other_alternatives(option, types)

    def plain_scalars(self, option: Schema, types: JsonTypes) -> list[str]:
        """Return the terminals for constants, and for numbers without `multipleOf`."""
        terminals = []
        if "enum" in option:
            values = self.enum_values(option, types - STRING - CONTAINERS)
        else:
            values = [value for value in (None, True, False) if types_of_value(value) <= types]
            if "integer" in types and "multipleOf" not in option:
                bodies = numbers.terminals_for(option, _widest_number(types))
                terminals = list(map(self.rules.terminal, bodies))
        spellings = [spelling for value in values for spelling in self._spellings(value)]
        return [*map(literal, spellings), *terminals]

    def other_alternatives(self, option: Schema, types: JsonTypes) -> list[str]:
        """Return the alternatives for all but plain scalars and an `enum`'s strings."""
        alternatives: list[str | None] = []
        if "enum" in option:
            rest = {keyword: value for keyword, value in option.items() if keyword != "enum"}
            for value in option["enum"]:
                if types_of_value(value) & types & CONTAINERS:
                    alternatives.append(self.value({"allOf": [_schema_of(value), rest]}))
            return [alternative for alternative in alternatives if alternative]
        if "integer" in types and "multipleOf" in option:
            multiples = numbers.multiples_schema(option, _widest_number(types))
            if not self._problem(multiples):
                alternatives.append(self.rules.rule(inline_json(multiples)))
        if "string" in types and self.has_strings(option):
            alternatives.append(self._string(option))
        if "array" in types:
            alternatives.append(self._array(option))
        if "object" in types:
            alternatives.append(self.object(option, "{", "}", self._key))
        return [alternative for alternative in alternatives if alternative]

    def enum_values(self, option: Schema, types: JsonTypes) -> list[Any]:
        """Return the values of an `enum` that have these types and fit the other keywords."""
        rest = {keyword: value for keyword, value in option.items() if keyword != "enum"}
        values = (value for value in option["enum"] if types_of_value(value) & types)
        return [value for value in values if fits(rest, value)]

    def has_strings(self, option: Schema) -> bool:
        """Tell whether any string fits an option."""
        schema = _string_schema(option)
        return len(schema) == 1 or not self._problem(schema)

    def raw_text(self, option: Schema) -> str:
        """Return the terminal for an option's strings, where they stand unescaped."""
        if "format" in option and option["format"] not in STRING_FORMATS:
            self.relaxed.add("format")
        return self.rules.terminal(RAW.allowed_by(option))

    def object(
        self, option: Schema, opening: str, closing: str, write_key: Callable[[Key], str]
    ) -> str | None:
        """Return the rule for an object. `write_key` gives the terminal before a value."""
        close = self._closing(closing)

        def write_member(key: Key, schema: Any) -> Member | None:
            value = self.value(schema)
            if value is None:
                return None
            pair = f"{self.rules.terminal(write_key(key))} {value}"
            return Member(f"{pair} {self._comma}", f"{pair} {close}")

        members = self.members(option, write_member)
        if members is None:
            return None
        order = in_order if self._is_fixed else in_any_order
        alternatives = [close] if members.may_be_empty else []
        if rule := order(self.rules, members):
            alternatives.append(rule)
        return f"{self._opening(opening)} {either(alternatives)}"

    def members(self, option: Schema, write: WriteMember) -> Members | None:
        """Write each member that an object may have. Return None if no object fits."""
        required = set(option.get("required", ()))
        named = []
        for name in names_of(option):
            if written := write(Key(name), member(option, name)):
                named.append(replace(written, is_required=name in required))
            elif name in required:
                return None
        others = []
        for key, schema in _other_keys(option):
            if written := write(key, schema):
                others.append(written)
        min_count = max(0, int(option.get("minProperties", 0)) - len(required))
        max_count = None
        if "maxProperties" in option:
            max_count = int(option["maxProperties"]) - len(required)
        has_too_few = not others and min_count > len(named) - len(required)
        if has_too_few or (max_count is not None and max_count < min_count):
            return None
        invites_others = option.keys() & {"additionalProperties", "patternProperties"}
        others_wait = OTHERS_WAIT in option and not invites_others
        return Members(named, others, min_count, max_count, others_wait)

    def _key(self, key: Key) -> str:
        colon = self._separator(":")
        quote = self._notation.raw_quote
        if not quote:
            return f"{self._quoted(key.terminal)} {colon}"
        text = key.terminal(RAW)
        quoted = f"{self._raw_quoted(text, quote)} {colon}"
        if key.name is not None and not re.fullmatch(BARE_KEY, key.name):
            return quoted
        return either([f'({text} & {matching(BARE_KEY)}) ":" {matching(GAP)}', quoted])

    def _array(self, option: Schema) -> str | None:
        min_count = int(option.get("minItems", 0))
        max_count = int(option["maxItems"]) if "maxItems" in option else None
        rest = self.value(option.get("items", True))
        leading = list(map(self.value, option.get("prefixItems", ()))) or [rest]
        if None in leading:
            # The array must end before the first item that no value fits.
            leading = leading[: leading.index(None)]
            rest = None
        if rest is None:
            max_count = len(leading) if max_count is None else min(max_count, len(leading))
        if max_count is not None and max_count < min_count:
            return None
        leading = leading[:max_count]
        body = ""
        if max_count is None or max_count > len(leading):
            min_rest = max(0, min_count - len(leading))
            max_rest = "" if max_count is None else max_count - len(leading)
            body = f"({self._comma} {rest}){{{min_rest},{max_rest}}}"
        for index in reversed(range(len(leading))):
            comma = self._comma if index else ""
            items = f"{comma} {leading[index]} {body}"
            body = self.rules.rule(items if index < min_count else f"({items})?")
        return f"{self._opening('[')} {body} {self._closing(']')}"

    def _string(self, option: Schema) -> str:
        if quote := self._notation.raw_quote:
            if len(_string_schema(option)) == 1:
                return self.rules.lazy_terminal(f"{literal(quote)} {ANYTHING} {literal(quote)}")
            return self.rules.terminal(self._raw_quoted(self.raw_text(option), quote))
        try:
            if "format" in option and option["format"] not in STRING_FORMATS:
                raise UnsupportedSchemaError("format")
            return self.rules.terminal(self._quoted(lambda strings: strings.allowed_by(option)))
        except UnsupportedSchemaError:
            return self.rules.rule(inline_json(_string_schema(option)))

    def _fixed_string(self, text: str) -> str:
        quote = self._notation.raw_quote
        if not quote:
            return self._quoted(lambda strings: strings.exactly(text))
        if quote in text:
            raise UnsupportedSchemaError("enum")
        return literal(quote + text + quote)

    def _quoted(self, write_text: Callable[[Strings], str]) -> str:
        return either(
            f"{literal(quoting.quote)} {write_text(Strings(quoting))} {literal(quoting.quote)}"
            for quoting in self._quotings
        )

    def _raw_quoted(self, text: str, quote: str) -> str:
        inside = without(text, [holding(literal(quote))])
        return f"{literal(quote)} {inside} {literal(quote)}"

    def _spellings(self, value: Any) -> list[str]:
        if "number" in types_of_value(value):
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


def _widest_number(types: JsonTypes) -> str:
    return "number" if "number" in types else "integer"


def _other_keys(option: Schema) -> Iterator[tuple[Key, Any]]:
    """Yield the keys that an option does not name, with their schemas."""
    names = names_of(option)
    patterned = option.get("patternProperties", {})
    for pattern, schema in patterned.items():
        rivals = [other for other in patterned if other != pattern]
        yield Key(None, pattern, names, rivals), schema
    yield Key(None, None, names, list(patterned)), option.get("additionalProperties", True)


def _string_schema(option: Schema) -> Schema:
    """Return an option's keywords for strings, as llguidance takes them."""
    schema = {keyword: option[keyword] for keyword in _OF_STRINGS if keyword in option}
    if patterns := option.get("pattern"):
        schema["allOf"] = [{"pattern": pattern} for pattern in patterns]
    return schema | {"type": "string"}


def _schema_of(value: list[Any] | dict[str, Any]) -> Schema:
    """Return the schema that only this value fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    return {
        "type": "object",
        "properties": {name: {"const": item} for name, item in value.items()},
        "required": list(value),
        "additionalProperties": False,
    }
