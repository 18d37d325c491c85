"""What the parser must know of a tool's schema, where strings stand without quotes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backends.chat.formats.patterns import GAP, escaped
from backends.chat.schemas import (
    ANY,
    CONTAINERS,
    MALFORMED,
    OF_SCALARS,
    RESTRICTING,
    STRING,
    WITH_ONE,
    JsonTypes,
    Options,
    Schema,
    item,
    member,
    names_of,
    types_of,
    types_of_any,
)

# The characters with which a value of each type starts.
_STARTS = {
    "string": "\"'",
    "object": "{",
    "array": "[",
    "integer": "-0123456789",
    "boolean": "tfTF",
    "null": "nN",
}


@dataclass(frozen=True)
class Parameter:
    """What one argument may be. By default, anything."""

    types: JsonTypes = ANY
    # A text is a number, a boolean or null only if it fits one of these options.
    scalars: Sequence[Schema] = ({},)
    # For an array or an object whose schema the grammar must enforce: the pattern of its start.
    # A text that starts so is one. With a list of strings, `["a` does, and `[a-z]+` does not.
    openings: Mapping[str, str] = field(default_factory=dict)

    @property
    def free_containers(self) -> JsonTypes:
        """The types of container that a text has if it turns out to be such JSON."""
        return (self.types & CONTAINERS).difference(self.openings)

    @staticmethod
    def of(options: Sequence[Schema], root: Options) -> Parameter:
        """Describe an argument that may fit any of these options."""
        types = types_of_any(options)
        if not types:
            return Parameter()
        scalars = []
        for option in options:
            if types_of(option) - STRING - CONTAINERS:
                scalars.append({key: option[key] for key in OF_SCALARS if key in option})
        free_types = types_of_any(filter(_is_free, options))
        enforced = types & CONTAINERS
        if "string" in free_types:
            enforced -= free_types
        openings = {}
        if "object" in enforced:
            openings["object"] = _opening("{", _STARTS["string"] + "}")
        if "array" in enforced:
            openings["array"] = _opening("[", _starts_of_items(options, root) + "]")
        return Parameter(types, scalars, openings)

    def to_json(self) -> Any:
        return [list(self.types), self.scalars, self.openings]

    @staticmethod
    def from_json(value: Any) -> Parameter:
        types, scalars, openings = value
        return Parameter(frozenset(types), scalars, openings)


def _opening(bracket: str, next_characters: str) -> str:
    return f"{escaped(bracket)}{GAP}[{escaped(next_characters)}]"


def _is_free(option: Schema) -> bool:
    """Tell whether an option restricts only the type."""
    for keyword in option.keys() & RESTRICTING:
        allows_anything = keyword in (*WITH_ONE, "properties") and option[keyword] in (True, {})
        if not allows_anything:
            return False
    return True


def _starts_of_items(options: Sequence[Schema], root: Options) -> str:
    """Return the characters with which the first item of these options' arrays may start."""
    first_items = []
    for option in options:
        if "array" in types_of(option):
            first_items += root.of(item(option, 0))
    types = types_of_any(first_items)
    return "".join(starts for json_type, starts in _STARTS.items() if json_type in types)


TEXT = Parameter(STRING, scalars=())
NO_TEXT = Parameter(ANY - STRING)


@dataclass(frozen=True)
class Parameters:
    """All parameters of one tool."""

    named: Mapping[str, Parameter] = field(default_factory=dict)
    others: Parameter = field(default_factory=Parameter)
    # Whether the tool takes only the `named` ones.
    are_all_named: bool = False

    def get(self, name: str) -> Parameter:
        return self.named.get(name, self.others)

    @staticmethod
    def of(schema: Schema) -> Parameters:
        """Describe a tool's arguments. Where its schema is malformed, they may be anything."""
        options = Options(schema)

        def parameter(schemas: Iterable[Any]) -> Parameter:
            with contextlib.suppress(*MALFORMED):
                own = [option for part in schemas for option in options.of(part)]
                return Parameter.of(own, options)
            return Parameter()

        with contextlib.suppress(*MALFORMED):
            named: dict[str, list[Any]] = {}
            others = []
            for option in options.of(schema):
                for name in names_of(option):
                    named.setdefault(name, []).append(member(option, name))
                others += option.get("patternProperties", {}).values()
                others.append(option.get("additionalProperties", True))
            parameters = {name: parameter(schemas) for name, schemas in named.items()}
            are_all_named = all(other is False for other in others)
            return Parameters(parameters, parameter(others), are_all_named)
        return Parameters()

    def to_json(self) -> Any:
        named = {name: parameter.to_json() for name, parameter in self.named.items()}
        return [named, self.others.to_json(), self.are_all_named]

    @staticmethod
    def from_json(value: Any) -> Parameters:
        named, others, are_all_named = value
        parameters = {name: Parameter.from_json(entry) for name, entry in named.items()}
        return Parameters(parameters, Parameter.from_json(others), are_all_named)
