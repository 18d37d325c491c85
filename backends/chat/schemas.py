"""Takes a JSON Schema apart, for formats whose arguments llguidance cannot check as JSON.
Combinations multiply, so this runs in the grammar's process, under its limits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from urllib.parse import unquote

Kinds: TypeAlias = frozenset[str]
Schema: TypeAlias = dict[str, Any]

ANY: Kinds = frozenset({"string", "number", "integer", "boolean", "null", "object", "array"})
STRING: Kinds = frozenset({"string"})
COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_KINDS_OF_TYPE: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    dict: {"object"},
    list: {"array"},
}
_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_DECIDING = ("pattern", "multipleOf", "prefixItems", "patternProperties")
# What a schema that is not one can raise here.
MALFORMED = (TypeError, ValueError, LookupError, AttributeError, RecursionError)


class TangledSchemaError(ValueError):
    """Names the keyword that could not be merged with another."""


def kinds_of_value(value: Any) -> Kinds:
    return frozenset(_KINDS_OF_TYPE.get(type(value), {"null"}))


def kinds_of(option: Schema) -> Kinds:
    """What an option's values may be. A number may be an integer."""
    given = option.get("type", [])
    kinds = ANY.intersection([given] if isinstance(given, str) else given) or ANY
    kinds |= {"integer"} if "number" in kinds else set()
    if "enum" in option:
        return kinds & frozenset().union(*map(kinds_of_value, option["enum"]))
    return kinds


def resolve(root: Any, reference: str) -> Any:
    start, *steps = unquote(reference).split("/")
    if start != "#":
        raise KeyError(reference)
    for step in steps:
        root = root[int(step) if isinstance(root, list) else _unescaped(step)]
    return root


def _unescaped(step: str) -> str:
    return step.replace("~1", "/").replace("~0", "~")


class Options:
    """Lists the alternatives of a schema's parts, each free of references and combinations."""

    def __init__(self, root: Schema) -> None:
        self._root, self._of_reference = root, dict[str, list[Schema]]()

    def of(self, schema: Any) -> list[Schema]:
        if isinstance(schema, bool):
            return [{}] if schema else []
        own = {key: value for key, value in schema.items() if key not in COMBINING}
        if "const" in own:
            own["enum"] = [own.pop("const")]
        factors = [self._referred(schema["$ref"])] if "$ref" in schema else []
        factors += map(self.of, schema.get("allOf", ()))
        for key in ("anyOf", "oneOf"):
            if key in schema:
                factors.append([option for each in schema[key] for option in self.of(each)])
        options = [own]
        for factor in factors:
            merged = (self._merge(one, other) for one in options for other in factor)
            options = [option for option in merged if option is not None]
        return options

    def _referred(self, reference: str) -> list[Schema]:
        if reference not in self._of_reference:
            self._of_reference[reference] = self.of(resolve(self._root, reference))
        return self._of_reference[reference]

    def _merge(self, one: Schema, other: Schema) -> Schema | None:
        merged = other | one
        for key in one.keys() & other.keys():
            first, second = one[key], other[key]
            if key == "type":
                merged[key] = sorted(kinds_of({key: first}) & kinds_of({key: second}))
            elif key == "enum":
                spelled = set(map(repr, second))
                merged[key] = [value for value in first if repr(value) in spelled]
            elif key == "required":
                merged[key] = [*first, *second]
            elif key in _LOWER or key in _UPPER:
                merged[key] = (max if key in _LOWER else min)(first, second)
            elif key in ("items", "additionalProperties"):
                merged[key] = {"allOf": [first, second]}
            elif key in _DECIDING and first != second:
                raise TangledSchemaError(key)
        if _has_members(one) and _has_members(other):
            names = [*one.get("properties", ()), *other.get("properties", ())]
            merged["properties"] = {
                name: {"allOf": [member(one, name), member(other, name)]} for name in names
            }
        return None if [] in (merged.get("type"), merged.get("enum")) else merged


def _has_members(option: Schema) -> bool:
    return "properties" in option or "additionalProperties" in option


def member(option: Schema, name: str) -> Any:
    return option.get("properties", {}).get(name, other_members(option))


def other_members(option: Schema) -> Any:
    """The schema of the members that `properties` does not name, whatever their keys."""
    rest = option.get("additionalProperties", True)
    if patterned := option.get("patternProperties"):
        return {"anyOf": [*patterned.values(), rest]}
    return rest


@dataclass(frozen=True)
class ParameterKinds:
    """What each argument of a tool may be."""

    named: Mapping[str, Kinds] = field(default_factory=dict)
    others: Kinds = ANY

    def of(self, name: str) -> Kinds:
        return self.named.get(name, self.others)

    def to_json(self) -> Any:
        return [{name: list(each) for name, each in self.named.items()}, list(self.others)]

    @staticmethod
    def from_json(value: Any) -> ParameterKinds:
        named = {name: frozenset(each) for name, each in value[0].items()}
        return ParameterKinds(named, frozenset(value[1]))


def parameter_kinds(parameters: Schema) -> ParameterKinds:
    """Where the schema cannot be understood, an argument may be anything."""
    options = Options(parameters)

    def kinds(schemas: Iterable[Any]) -> Kinds:
        with contextlib.suppress(*MALFORMED):
            found = (kinds_of(option) for schema in schemas for option in options.of(schema))
            return frozenset().union(*found) or ANY
        return ANY

    with contextlib.suppress(*MALFORMED):
        objects, schemas = options.of(parameters), dict[str, list[Any]]()
        for option in objects:
            for name, schema in option.get("properties", {}).items():
                schemas.setdefault(name, []).append(schema)
        named = {name: kinds(each) for name, each in schemas.items()}
        return ParameterKinds(named, kinds(map(other_members, objects)))
    return ParameterKinds()
