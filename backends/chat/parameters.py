"""What the parser must know of a tool's schema, where a format writes strings without quotes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backends.chat.schemas import (
    ANY,
    CONTAINERS,
    MALFORMED,
    OF_SCALARS,
    RESTRICTING,
    STRING,
    Kinds,
    Options,
    Schema,
    kinds_of,
    member,
    names_of,
)


@dataclass(frozen=True)
class Parameter:
    """What one argument may be. By default, anything."""

    kinds: Kinds = ANY
    # A text is a number, a boolean or null only if it fits one of these options.
    scalars: Sequence[Schema] = ({},)
    # A text that opens like one of these is one. Any other is only if it turns out to be JSON.
    opened_kinds: Kinds = frozenset()

    @staticmethod
    def of(options: Sequence[Schema]) -> Parameter:
        kinds = frozenset[str]().union(*map(kinds_of, options))
        if not kinds:
            return Parameter()
        scalars = [
            {keyword: each[keyword] for keyword in OF_SCALARS if keyword in each}
            for each in options
            if kinds_of(each) - STRING - CONTAINERS
        ]
        free = (kinds_of(each) for each in options if not each.keys() & RESTRICTING)
        free_kinds = frozenset[str]().union(*free)
        opened_kinds = kinds & CONTAINERS
        if "string" in free_kinds:
            opened_kinds -= free_kinds
        return Parameter(kinds, scalars, opened_kinds)

    def to_json(self) -> Any:
        return [list(self.kinds), self.scalars, list(self.opened_kinds)]

    @staticmethod
    def from_json(value: Any) -> Parameter:
        kinds, scalars, opened_kinds = value
        return Parameter(frozenset(kinds), scalars, frozenset(opened_kinds))


TEXT = Parameter(STRING, scalars=())
NO_TEXT = Parameter(ANY - STRING)


@dataclass(frozen=True)
class Parameters:
    """All parameters of one tool."""

    named: Mapping[str, Parameter] = field(default_factory=dict)
    others: Parameter = field(default_factory=Parameter)

    def get(self, name: str) -> Parameter:
        return self.named.get(name, self.others)

    @staticmethod
    def of(schema: Schema) -> Parameters:
        """Where the schema cannot be understood, an argument may be anything."""
        options = Options(schema)

        def parameter(schemas: Iterable[Any]) -> Parameter:
            with contextlib.suppress(*MALFORMED):
                return Parameter.of([option for each in schemas for option in options.of(each)])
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
            return Parameters(parameters, parameter(others))
        return Parameters()

    def to_json(self) -> Any:
        return [{name: each.to_json() for name, each in self.named.items()}, self.others.to_json()]

    @staticmethod
    def from_json(value: Any) -> Parameters:
        named = {name: Parameter.from_json(each) for name, each in value[0].items()}
        return Parameters(named, Parameter.from_json(value[1]))
