"""Takes a JSON Schema apart. Combinations multiply, so `Options` runs in the grammar's process,
under its limits."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, TypeAlias
from urllib.parse import unquote

import regex

Kinds: TypeAlias = frozenset[str]
Schema: TypeAlias = dict[str, Any]

ANY: Kinds = frozenset({"string", "number", "integer", "boolean", "null", "object", "array"})
STRING: Kinds = frozenset({"string"})
CONTAINERS: Kinds = frozenset({"object", "array"})
COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
# Keywords that restrict no value.
REMARKS = ("title", "description", "default", "examples", "$comment")
# Keywords whose value is a schema, a list of schemas, or a map of them.
WITH_ONE = ("items", "additionalProperties")
WITH_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
WITH_MAP = ("properties", "patternProperties", "$defs", "definitions")
# Our own keyword. Where an object's schema says nothing of unlisted keys, they wait for the
# required ones: a model's first unlisted key is most often a wrong name for one of those.
OTHERS_WAIT = "x-others-wait"
# What a schema that is not one can raise here.
MALFORMED = (TypeError, ValueError, LookupError, AttributeError, RecursionError, regex.error)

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
_BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
# In an option each of these is a list, and all of its entries hold.
_LISTED = ("pattern", "multipleOf")
_OF_MEMBERS = ("properties", "patternProperties", "additionalProperties")
OF_SCALARS = ("type", "enum", "multipleOf", *_BOUNDS)
RESTRICTING = frozenset(
    {"enum", "format", "required", "items", "prefixItems", *_LOWER, *_UPPER, *_LISTED, *_OF_MEMBERS}
)
_OWN = RESTRICTING | {"type", OTHERS_WAIT}


class TangledSchemaError(ValueError):
    """Names a keyword that our grammars cannot express, alone or with another."""


def parts_of(schema: Any) -> Iterator[Schema]:
    """The schema and all schemas inside it. The caller may change each part before its own parts
    are visited."""
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if not isinstance(part, dict):
            continue
        yield part
        waiting += [part.get(key) for key in WITH_ONE]
        for key in WITH_LIST:
            if isinstance(part.get(key), list):
                waiting += part[key]
        for key in WITH_MAP:
            if isinstance(part.get(key), dict):
                waiting += part[key].values()


def kinds_of_value(value: Any) -> Kinds:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return frozenset(_KINDS_OF_TYPE.get(type(value), {"null"}))


def kinds_of(option: Schema) -> Kinds:
    """What an option's values may be. A number may be an integer."""
    given = option.get("type", [])
    kinds = ANY.intersection([given] if isinstance(given, str) else given) or ANY
    kinds |= {"integer"} if "number" in kinds else set()
    if "enum" in option:
        return kinds & frozenset().union(*map(kinds_of_value, option["enum"]))
    return kinds


def fits(option: Schema, value: Any) -> bool:
    """Whether a value that is no array or object fits the option. `format` is not checked."""
    kinds = kinds_of_value(value)
    if not kinds & kinds_of({"type": option.get("type", [])}):
        return False
    if "enum" in option and _spelled(value) not in map(_spelled, option["enum"]):
        return False
    if "string" in kinds:
        has_length = option.get("minLength", 0) <= len(value) <= option.get("maxLength", len(value))
        return has_length and all(regex.search(each, value) for each in option.get("pattern", ()))
    if "number" in kinds:
        bounds = (holds(value, option[key]) for key, holds in _BOUNDS.items() if key in option)
        rests = (Fraction(str(value)) % Fraction(str(by)) for by in option.get("multipleOf", ()))
        return all(bounds) and not any(rests)
    return True


def _spelled(value: Any) -> str:
    """Equal values get equal texts: 1 and 1.0 do, and 1 and true do not."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, sort_keys=True)


def resolve(root: Any, reference: str) -> Any:
    base, _, fragment = unquote(reference).partition("#")
    if base:
        root = _part_with(root, "$id", base)
    if fragment and not fragment.startswith("/"):
        return _part_with(root, "$anchor", fragment)
    for step in fragment.split("/")[1:]:
        root = root[int(step) if isinstance(root, list) else _unescaped(step)]
    return root


def _part_with(root: Any, keyword: str, name: str) -> Schema:
    found = [part for part in parts_of(root) if part.get(keyword) == name]
    if len(found) != 1:
        raise TangledSchemaError("$ref")
    return found[0]


def _unescaped(step: str) -> str:
    return step.replace("~1", "/").replace("~0", "~")


class Options:
    """Lists the alternatives of a schema's parts, each free of references and combinations."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._of_reference: dict[str, list[Schema]] = {}

    def of(self, schema: Any) -> list[Schema]:
        if isinstance(schema, bool):
            return [{}] if schema else []
        # As llguidance does, we order properties by where their keyword stands.
        factors = []
        for key, value in schema.items():
            if key == "$ref":
                factors.append(self._referred(value))
            elif key == "allOf":
                factors += map(self.of, value)
            elif key in ("anyOf", "oneOf"):
                factors.append([option for each in value for option in self.of(each)])
            elif key == "const":
                factors.append([{"enum": [value]}])
            elif key == "properties":
                factors.append([_own_keywords(schema)])
        options = [{} if "properties" in schema else _own_keywords(schema)]
        for factor in factors:
            merged = (_merge(one, other) for one in options for other in factor)
            options = [option for option in merged if option is not None]
        return options

    def _referred(self, reference: str) -> list[Schema]:
        if reference not in self._of_reference:
            self._of_reference[reference] = self.of(resolve(self._root, reference))
        return self._of_reference[reference]


def _own_keywords(schema: Schema) -> Schema:
    own = {key: value for key, value in schema.items() if key in _OWN}
    for key in _LISTED:
        if key in own and not isinstance(own[key], list):
            own[key] = [own[key]]
    return own


def _merge(one: Schema, other: Schema) -> Schema | None:
    """The option whose values fit both, or None if there are plainly none."""
    merged = other | one
    for key in one.keys() & other.keys():
        first, second = one[key], other[key]
        if key == "type":
            merged[key] = sorted(kinds_of({key: first}) & kinds_of({key: second}))
        elif key == "enum":
            spelled = set(map(_spelled, second))
            merged[key] = [value for value in first if _spelled(value) in spelled]
        elif key == "required" or key in _LISTED:
            merged[key] = [*first, *second]
        elif key in _LOWER:
            merged[key] = max(first, second)
        elif key in _UPPER:
            merged[key] = min(first, second)
        elif key in WITH_ONE:
            merged[key] = _all_of(first, second)
        elif key in ("format", "patternProperties") and first != second:
            raise TangledSchemaError(key)
    if "prefixItems" in merged:
        length = max(len(each.get("prefixItems", ())) for each in (one, other))
        merged["prefixItems"] = [_all_of(item(one, at), item(other, at)) for at in range(length)]
    if one.keys() & _OF_MEMBERS and other.keys() & _OF_MEMBERS:
        merged |= _merged_members(one, other)
    return None if [] in (merged.get("type"), merged.get("enum")) else merged


def _merged_members(one: Schema, other: Schema) -> Schema:
    names = [*one.get("properties", ()), *other.get("properties", ())]
    patterns = [*one.get("patternProperties", ()), *other.get("patternProperties", ())]

    def patterned(option: Schema, pattern: str) -> Any:
        rest = option.get("additionalProperties", True)
        return option.get("patternProperties", {}).get(pattern, rest)

    merged = {"properties": {key: _all_of(member(one, key), member(other, key)) for key in names}}
    if patterns:
        merged["patternProperties"] = {
            each: _all_of(patterned(one, each), patterned(other, each)) for each in patterns
        }
    return merged


def _all_of(*schemas: Any) -> Any:
    restricting = [each for each in schemas if each is not True]
    return restricting[0] if len(restricting) == 1 else {"allOf": restricting}


def item(option: Schema, index: int) -> Any:
    """The schema of an array's item."""
    leading = option.get("prefixItems", ())
    return leading[index] if index < len(leading) else option.get("items", True)


def member(option: Schema, name: str) -> Any:
    """The schema of an object's member."""
    patterned = option.get("patternProperties", {})
    schemas = [schema for pattern, schema in patterned.items() if regex.search(pattern, name)]
    if name in option.get("properties", ()):
        schemas.append(option["properties"][name])
    return _all_of(*schemas) if schemas else option.get("additionalProperties", True)


def names_of(option: Schema) -> list[str]:
    """The members that an object's option names."""
    return list(dict.fromkeys([*option.get("properties", ()), *option.get("required", ())]))
