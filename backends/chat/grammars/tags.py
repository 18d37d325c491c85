"""The grammar of arguments that each stand between tags. `Tags` says where a string ends.

A value and the tags after it are one lexeme, since only those tags show where it ends. In Qwen's
format, for a tool with the keys `path` and `mode`:

    a\\n</parameter>\\n<parameter=    The usual end. The grammar then demands a key of the tool.
    a\\n<parameter=mode>              A slip. The key proves that the value has ended.
    a\\n<parameter=x>                 A slip with no proof, so the value goes on.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from backends.chat.formats.notation import CONSTANTS, Tags
from backends.chat.formats.patterns import GAP, escaped
from backends.chat.grammars import numbers
from backends.chat.grammars.lark import (
    ANYTHING,
    SPACE,
    either,
    ending_with,
    holding,
    literal,
    matching,
    starting_with,
    without,
)
from backends.chat.grammars.members import Member, in_any_order
from backends.chat.grammars.values import RAW, Key, ValueGrammar
from backends.chat.parsing.parameters import NO_TEXT, TEXT, Parameter, Parameters
from backends.chat.schemas import (
    STRING,
    JsonTypes,
    Schema,
    UnsupportedSchemaError,
    names_of,
    types_of,
    types_of_any,
)

_SCALARS = {
    "null": [*map(literal, CONSTANTS["null"])],
    "boolean": [*map(literal, CONSTANTS["true"] + CONSTANTS["false"])],
    "integer": [matching(numbers.INTEGER)],
    "number": [matching(numbers.NUMBER)],
}


class TagGrammar:
    """Writes the rules for one tool's arguments."""

    def __init__(
        self, values: ValueGrammar, tags: Tags, parameters: Parameters, after_a_call: list[str]
    ) -> None:
        """`after_a_call` are the texts with which a reply may go on after these arguments."""
        self._values = values
        self._rules = values.rules
        self._tags = tags
        self._parameters = parameters
        self._before_key = literal(tags.before_key)
        self._close = self._rules.terminal(matching(tags.close_pattern))
        self._gap = self._rules.terminal(matching(GAP))
        # For what is barred. Counting the whitespace there would multiply the lexer's states.
        self._any_closing_tag = f"{literal(tags.closing_tag)} {SPACE}"
        # What must follow a tag for it to end a string after a slip.
        keys = [literal(name + end) for name in parameters.named for end in tags.key_ends]
        sequels = [f"{SPACE} {literal(text)}" for text in after_a_call]
        self._proofs = {self._before_key: keys, self._close: sequels}
        self._longer_texts: dict[str, Member] = {}

    def arguments(self, option: Schema) -> str | None:
        """Return the rule from a call's head to its close, or None if no arguments fit."""
        # After a slip, the parser takes only a key that it knows for one.
        has_other_keys = "patternProperties" in option
        has_other_keys |= option.get("additionalProperties") is not False
        knows_keys = not has_other_keys and self._parameters.named.keys() >= {*names_of(option)}
        members = self._values.members(option, partial(self._argument, knows_keys=knows_keys))
        if members is None:
            return None
        alternatives = []
        if members.may_be_empty:
            alternatives.append(self._rules.terminal(f"{matching(GAP)} {self._close}"))
        rule = in_any_order(self._rules, members)
        if rule:
            first_tag = self._rules.terminal(f"{matching(GAP)} {self._before_key}")
            alternatives.append(f"{first_tag} {rule}")
        return either(alternatives)

    def _argument(self, key: Key, schema: Any, *, knows_keys: bool) -> Member | None:
        tags = self._tags
        if tags.after_key_of_string:
            parameters = [NO_TEXT, TEXT]
        elif key.name is None:
            parameters = [self._parameters.others]
        else:
            parameters = [self._parameters.get(key.name)]
        alternatives = []
        for key_end, parameter in zip(tags.key_ends, parameters, strict=True):
            value = self._value(schema, parameter, knows_keys)
            if value:
                alternatives.append(_prefixed(self._key(key, key_end), value))
        return self._any_of(alternatives) if alternatives else None

    def _key(self, key: Key, end: str) -> str:
        ends = self._tags.key_ends
        if key.name is None:
            known = [*key.barred_names, *self._parameters.named]
            line = matching(rf"[^\s<{escaped(end[0])}][^\n{escaped(end[0])}]*")
            text = f"({replace(key, barred_names=known).terminal(RAW)} & {line})"
        elif key.name.startswith("<") or any(key_end in key.name for key_end in ends):
            raise UnsupportedSchemaError("properties")
        else:
            text = key.terminal(RAW)
        line_break = r"/\n?/" if self._tags.breaks_before_value else ""
        return self._rules.terminal(f"{text} {literal(end)} {line_break}")

    def _value(self, schema: Any, parameter: Parameter, knows_keys: bool) -> Member | None:
        values = self._values
        options = values.options.of(schema)
        own_types = types_of_any(options)
        alternatives = []
        for option in options:
            types = types_of(option) & parameter.types
            fixed = values.plain_scalars(option, types)
            if "string" in types and "enum" in option:
                texts = map(RAW.exactly, values.enum_values(option, STRING))
                fixed += [self._as_string(text, parameter, own_types) for text in texts]
            elif "string" in types and values.has_strings(option):
                text = self._as_string(values.raw_text(option), parameter, own_types)
                if option.keys() & {"maxLength", "pattern", "format"}:
                    alternatives.append(self._mendable_text(self._without_tags(text), knows_keys))
                else:
                    alternatives.append(self._open_text(text))
            if fixed:
                alternatives.append(self._ended(self._rules.terminal(either(fixed)), knows_keys))
            if "string" in parameter.types:
                # The others are texts to the lexer, and the parser sees what they turn out to be.
                types -= parameter.free_containers
            for alternative in values.other_alternatives(option, types - STRING):
                alternatives.append(_prefixed(alternative, self._ended('""', knows_keys)))
        return self._any_of(alternatives) if alternatives else None

    def _as_string(self, text: str, parameter: Parameter, own_types: JsonTypes) -> str:
        """Narrow a terminal to what the parser takes for a string, or a value that fits."""
        barred = [starting_with(matching(opening)) for opening in parameter.openings.values()]
        for json_type in sorted(parameter.types - own_types):
            barred += _SCALARS.get(json_type, ())
        return without(text, barred)

    def _ended(self, text: str, knows_keys: bool) -> Member:
        """Return the rules for a text that cannot hold a tag, with the tags after it.

        A slip may stand before a key only if the parser knows all keys that may come next.
        """
        separators = [self._with_usual_end(text, self._before_key)]
        if knows_keys:
            separators.append(self._with_slip(text, self._before_key))
        closes = [self._with_usual_end(text, self._close), self._with_slip(text, self._close)]
        return Member(either(separators), either(closes))

    def _without_tags(self, text: str) -> str:
        before_tags = either([self._any_closing_tag, literal(self._tags.missing_tag)])
        ending = f"{before_tags} {either([self._before_key, self._close])}"
        return self._rules.terminal(without(text, [holding(ending)]))

    def _mendable_text(self, text: str, knows_keys: bool) -> Member:
        """Return the rules for a text that could hold the start of the tags after it.

        No mask can stop those tags. Where the model ends a call too soon, or starts an argument too
        many, the right tag follows.
        """
        ends = self._ended(text, knows_keys)
        ended_too_soon = f"{self._with_usual_end(text, self._close)} {self._before_key}"
        one_too_many = f"{self._with_usual_end(text, self._before_key)} {self._close}"
        return self._any_of([ends, Member(ended_too_soon, one_too_many)])

    def _open_text(self, start: str) -> Member:
        """Return the rules for a text that may go on after any tag which does not end it."""
        start = self._without_tags(start)
        # After a slip, the lexer takes any key but the tool's own for more text.
        alternatives = [self._mendable_text(start, knows_keys=True)]
        for tag in self._proofs:
            first = self._with_slip(start, tag)
            alternatives.append(_prefixed(first, self._rest_after(tag)))
        return self._any_of(alternatives)

    def _rest_after(self, tag: str) -> Member:
        if tag not in self._longer_texts:
            # Named first, since more tags may follow.
            names = Member(self._rules.new_name("rest"), self._rules.new_name("rest"))
            self._longer_texts[tag] = names
            barred = map(starting_with, self._proofs[tag])
            rest = self._open_text(without(ANYTHING, barred))
            self._rules.define(names.with_separator, rest.with_separator)
            self._rules.define(names.with_close, rest.with_close)
        return self._longer_texts[tag]

    def _with_usual_end(self, text: str, tag: str) -> str:
        if self._parameters.are_all_named:
            closed = f"{text} {literal(self._tags.after_value)} {self._gap}"
        else:
            closed = self._closed_in_any_layout(text)
        return self._rules.lazy_terminal(f"{closed} {tag}")

    def _with_slip(self, text: str, tag: str) -> str:
        """Return the terminal for a text that lacks its closing tag, or a line break there."""
        tags = self._tags
        unclosed = without(text, [ending_with(self._any_closing_tag)])
        alternatives = [f"{unclosed} {literal(tags.missing_tag)}"]
        if self._parameters.are_all_named and tags.closing_tag != tags.after_value:
            usual = ending_with(f"{literal(tags.after_value)} {SPACE}")
            alternatives.append(without(self._closed_in_any_layout(text), [usual]))
        return self._rules.lazy_terminal(f"{either(alternatives)} {tag}")

    def _closed_in_any_layout(self, text: str) -> str:
        if self._tags.breaks_after_value:
            # That line break is never part of the string.
            text = either([rf'{text} "\n"', without(text, [ending_with(r'"\n"')])])
        return f"{text} {literal(self._tags.closing_tag)} {self._gap}"

    def _any_of(self, members: list[Member]) -> Member:
        with_separator = self._rules.rule(either(member.with_separator for member in members))
        with_close = self._rules.rule(either(member.with_close for member in members))
        return Member(with_separator, with_close)


def _prefixed(prefix: str, member: Member) -> Member:
    return Member(f"{prefix} {member.with_separator}", f"{prefix} {member.with_close}")
