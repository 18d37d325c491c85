"""Takes a JSON Schema apart.

An *option* is one alternative of a schema, with no reference and no combination at its top level.
Combinations multiply, so `Options` runs only in the grammar's process, under its limits.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, TypeAlias
from urllib.parse import unquote

import regex

JsonTypes: TypeAlias = frozenset[str]
Schema: TypeAlias = dict[str, Any]

ANY: JsonTypes = frozenset({"string", "number", "integer", "boolean", "null", "object", "array"})
STRING: JsonTypes = frozenset({"string"})
CONTAINERS: JsonTypes = frozenset({"object", "array"})
COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
# Keywords that restrict no value.
ANNOTATIONS = ("title", "description", "default", "examples", "$comment")
# Keywords whose value is a schema, a list of schemas, or a map of them.
WITH_ONE = ("items", "additionalProperties")
WITH_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
WITH_MAP = ("properties", "patternProperties", "$defs", "definitions")
# Our own keyword. Where an object's schema says nothing of unlisted keys, they wait for the
# required ones: a model's first unlisted key is most often a wrong name for one of those.
OTHERS_WAIT = "x-others-wait"
# What a schema that is not one can raise here.
MALFORMED = (TypeError, ValueError, LookupError, AttributeError, RecursionError, regex.error)

_JSON_TYPES: dict[type, set[str]] = {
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


class UnsupportedSchemaError(ValueError):
    """Names a keyword that our grammars cannot express, alone or with another."""


def subschemas(schema: Any) -> Iterator[Schema]:
    """Yield a schema and all schemas inside it.

    The caller may change each one before those inside it are visited.
    """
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


def types_of_value(value: Any) -> JsonTypes:
    """Return the JSON types that a value has. 1.0 is an integer as well as a number."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return frozenset(_JSON_TYPES.get(type(value), {"null"}))


def types_of(option: Schema) -> JsonTypes:
    """Return the JSON types that an option's values may have. A number may be an integer."""
    given = option.get("type", [])
    if isinstance(given, str):
        given = [given]
    types = ANY.intersection(given) or ANY
    if "number" in types:
        types |= {"integer"}
    if "enum" in option:
        types &= frozenset().union(*map(types_of_value, option["enum"]))
    return types


def types_of_any(options: Iterable[Schema]) -> JsonTypes:
    """Return the JSON types that at least one of the options allows."""
    return frozenset[str]().union(*map(types_of, options))


def fits(option: Schema, value: Any) -> bool:
    """Tell whether a value that is no array or object fits an option. `format` is not checked."""
    types = types_of_value(value)
    if not types & types_of({"type": option.get("type", [])}):
        return False
    if "enum" in option and _canonical(value) not in map(_canonical, option["enum"]):
        return False
    if "string" in types:
        return _string_fits(option, value)
    if "number" in types:
        return _number_fits(option, value)
    return True


def _string_fits(option: Schema, text: str) -> bool:
    if not option.get("minLength", 0) <= len(text) <= option.get("maxLength", len(text)):
        return False
    return all(regex.search(pattern, text) for pattern in option.get("pattern", ()))


def _number_fits(option: Schema, number: float) -> bool:
    for keyword, holds in _BOUNDS.items():
        if keyword in option and not holds(number, option[keyword]):
            return False
    steps = option.get("multipleOf", ())
    return all(Fraction(str(number)) % Fraction(str(step)) == 0 for step in steps)


def _canonical(value: Any) -> str:
    """Return a text that only equal values share: 1 and 1.0 do, and 1 and true do not."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, sort_keys=True)


def resolve(root: Any, reference: str) -> Any:
    """Return the schema that a `$ref` names."""
    base, _, fragment = unquote(reference).partition("#")
    if base:
        root = _subschema_with(root, "$id", base)
    if fragment and not fragment.startswith("/"):
        return _subschema_with(root, "$anchor", fragment)
    for step in fragment.split("/")[1:]:
        key = int(step) if isinstance(root, list) else _unescaped(step)
        root = root[key]
    return root


def _subschema_with(root: Any, keyword: str, name: str) -> Schema:
    matches = [part for part in subschemas(root) if part.get(keyword) == name]
    if len(matches) != 1:
        raise UnsupportedSchemaError("$ref")
    return matches[0]


def _unescaped(step: str) -> str:
    return step.replace("~1", "/").replace("~0", "~")


class Options:
    """Lists the options of a root schema, and of the schemas inside it."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._of_reference: dict[str, list[Schema]] = {}

    def of(self, schema: Any) -> list[Schema]:
        """Return a schema's options. A value fits the schema if it fits any of them."""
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
                factors.append([option for branch in value for option in self.of(branch)])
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
    """Return the option whose values fit both, or None if there are plainly none."""
    merged = other | one
    for key in one.keys() & other.keys():
        first = one[key]
        second = other[key]
        if key == "type":
            merged[key] = sorted(types_of({key: first}) & types_of({key: second}))
        elif key == "enum":
            allowed = set(map(_canonical, second))
            merged[key] = [value for value in first if _canonical(value) in allowed]
        elif key == "required" or key in _LISTED:
            merged[key] = [*first, *second]
        elif key in _LOWER:
            merged[key] = max(first, second)
        elif key in _UPPER:
            merged[key] = min(first, second)
        elif key in WITH_ONE:
            merged[key] = _all_of(first, second)
        elif key in ("format", "patternProperties") and first != second:
            raise UnsupportedSchemaError(key)
    if "prefixItems" in merged:
        length = max(len(option.get("prefixItems", ())) for option in (one, other))
        merged["prefixItems"] = [
            _all_of(item(one, index), item(other, index)) for index in range(length)
        ]
    if one.keys() & _OF_MEMBERS and other.keys() & _OF_MEMBERS:
        merged |= _merged_members(one, other)
    if merged.get("type") == [] or merged.get("enum") == []:
        return None
    return merged


def _merged_members(one: Schema, other: Schema) -> Schema:
    names = [*one.get("properties", ()), *other.get("properties", ())]
    patterns = [*one.get("patternProperties", ()), *other.get("patternProperties", ())]

    def by_pattern(option: Schema, pattern: str) -> Any:
        rest = option.get("additionalProperties", True)
        return option.get("patternProperties", {}).get(pattern, rest)

    merged = {"properties": {key: _all_of(member(one, key), member(other, key)) for key in names}}
    if patterns:
        merged["patternProperties"] = {
            pattern: _all_of(by_pattern(one, pattern), by_pattern(other, pattern))
            for pattern in patterns
        }
    return merged


def _all_of(*schemas: Any) -> Any:
    restricting = [schema for schema in schemas if schema is not True]
    return restricting[0] if len(restricting) == 1 else {"allOf": restricting}


def item(option: Schema, index: int) -> Any:
    """Return the schema of an array's item."""
    leading = option.get("prefixItems", ())
    return leading[index] if index < len(leading) else option.get("items", True)


def member(option: Schema, name: str) -> Any:
    """Return the schema of an object's member."""
    by_pattern = option.get("patternProperties", {})
    schemas = [schema for pattern, schema in by_pattern.items() if regex.search(pattern, name)]
    if name in option.get("properties", ()):
        schemas.append(option["properties"][name])
    return _all_of(*schemas) if schemas else option.get("additionalProperties", True)


def names_of(option: Schema) -> list[str]:
    """Return the names of the members that an object's option mentions."""
    return list(dict.fromkeys([*option.get("properties", ()), *option.get("required", ())]))
