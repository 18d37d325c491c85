"""What the parser must know of a tool's schema, where a format writes strings without quotes."""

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
    Kinds,
    Options,
    Schema,
    item,
    kinds_of,
    member,
    names_of,
)

# The characters with which a value of each kind starts.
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

    kinds: Kinds = ANY
    # A text is a number, a boolean or null only if it fits one of these options.
    scalars: Sequence[Schema] = ({},)
    # For an array or an object whose schema the grammar must enforce: the pattern of its start.
    # A text that starts so is one. With a list of strings, `["a` does, and `[a-z]+` does not.
    openings: Mapping[str, str] = field(default_factory=dict)

    @property
    def free_containers(self) -> Kinds:
        """A text is one of these if it turns out to be such JSON."""
        return (self.kinds & CONTAINERS).difference(self.openings)

    @staticmethod
    def of(options: Sequence[Schema], root: Options) -> Parameter:
        kinds = frozenset[str]().union(*map(kinds_of, options))
        if not kinds:
            return Parameter()
        scalars = [
            {keyword: each[keyword] for keyword in OF_SCALARS if keyword in each}
            for each in options
            if kinds_of(each) - STRING - CONTAINERS
        ]
        free_kinds = frozenset[str]().union(*map(kinds_of, filter(_is_free, options)))
        enforced = kinds & CONTAINERS
        if "string" in free_kinds:
            enforced -= free_kinds
        openings = {}
        if "object" in enforced:
            openings["object"] = _opening("{", _STARTS["string"] + "}")
        if "array" in enforced:
            openings["array"] = _opening("[", _starts_of_items(options, root) + "]")
        return Parameter(kinds, scalars, openings)

    def to_json(self) -> Any:
        return [list(self.kinds), self.scalars, self.openings]

    @staticmethod
    def from_json(value: Any) -> Parameter:
        kinds, scalars, openings = value
        return Parameter(frozenset(kinds), scalars, openings)


def _opening(bracket: str, next_characters: str) -> str:
    return f"{escaped(bracket)}{GAP}[{escaped(next_characters)}]"


def _is_free(option: Schema) -> bool:
    """Whether an option restricts only the type."""
    keywords = {
        keyword
        for keyword, value in option.items()
        if keyword not in (*WITH_ONE, "properties") or value not in (True, {})
    }
    return not keywords & RESTRICTING


def _starts_of_items(options: Sequence[Schema], root: Options) -> str:
    """The characters with which the first item of these options' arrays may start."""
    arrays = (each for each in options if "array" in kinds_of(each))
    items = (each for array in arrays for each in root.of(item(array, 0)))
    kinds = frozenset[str]().union(*map(kinds_of, items))
    return "".join(starts for kind, starts in _STARTS.items() if kind in kinds)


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
        """Where the schema cannot be understood, an argument may be anything."""
        options = Options(schema)

        def parameter(schemas: Iterable[Any]) -> Parameter:
            with contextlib.suppress(*MALFORMED):
                own = [option for each in schemas for option in options.of(each)]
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
            are_all_named = all(each is False for each in others)
            return Parameters(parameters, parameter(others), are_all_named)
        return Parameters()

    def to_json(self) -> Any:
        named = {name: each.to_json() for name, each in self.named.items()}
        return [named, self.others.to_json(), self.are_all_named]

    @staticmethod
    def from_json(value: Any) -> Parameters:
        named = {name: Parameter.from_json(each) for name, each in value[0].items()}
        return Parameters(named, Parameter.from_json(value[1]), are_all_named=value[2])
