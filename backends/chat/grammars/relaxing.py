"""Makes a client's schema one that llguidance compiles, giving up as little as it can."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable

from backends.chat.grammars.lark import json_grammar
from backends.chat.schemas import (
    ANNOTATIONS,
    COMBINING,
    MALFORMED,
    WITH_LIST,
    WITH_MAP,
    WITH_ONE,
    Schema,
    resolve,
    subschemas,
)

# llguidance takes these only in some combinations with other keywords.
_PARTLY_SUPPORTED = ("minProperties", "maxProperties", "multipleOf", "patternProperties")
# The lexer keeps states for each length of a string, and 25,000 fill the process's memory.
_LONGEST_COUNTED = 10_000
# Giving these up breaks no promise: JSON Schema makes a format an annotation.
HARMLESS = frozenset({"format", "format's pattern"})


def closed_parameters(parameters: Schema | None) -> Schema:
    """Return a tool's schema with unlisted arguments forbidden, unless it calls for some."""
    schema: Schema = {**(parameters or {"properties": {}}), "type": "object"}
    if "properties" not in schema or schema.keys() & {*COMBINING, "if"}:
        return schema
    if not _requires_unlisted(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _requires_unlisted(schema: Schema) -> bool:
    listed = schema["properties"]
    required = schema.get("required")
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return False
    return any(str(name) not in listed for name in required)


class Relaxer:
    """Rewrites `schema` in place. `relaxed` names the keywords that it has given up."""

    def __init__(self, schema: Schema, problem: Callable[[str], str]) -> None:
        self.schema = schema
        self._problem = functools.cache(problem)
        self.relaxed: set[str] = set()

    def problem(self, schema: Schema | None = None) -> str:
        """Say why llguidance refuses a schema, by default the whole one, or say nothing."""
        grammar = json_grammar("schema", self.schema if schema is None else schema)
        return self._problem(json.dumps({"grammars": [grammar]}))

    def restate(self) -> None:
        """Say in other words what schema generators write, at no loss but `HARMLESS` ones."""
        for part in subschemas(self.schema):
            with contextlib.suppress(*MALFORMED):
                self._modernise(part)
                self._restate(part)

    def relax(self) -> None:
        """Give up what llguidance lacks, one keyword at a time."""
        for part in subschemas(self.schema):
            limit = part.get("maxLength")
            if isinstance(limit, int | float) and limit > _LONGEST_COUNTED:
                self._drop(part, "maxLength")
        steps = [self._drop_unknown, self._loosen_one_of]
        steps += [functools.partial(self._drop, keyword=keyword) for keyword in _PARTLY_SUPPORTED]
        for step in steps:
            if not self.problem():
                return
            for part in subschemas(self.schema):
                step(part)

    def _modernise(self, part: Schema) -> None:
        """Translate an older draft's keywords, and drop its name, which would hide the new."""
        part.pop("$schema", None)
        if "dependencies" in part:
            part["dependentSchemas"] = part.pop("dependencies")
        if isinstance(part.get("items"), list) and "prefixItems" not in part:
            part["prefixItems"] = part["items"]
            part["items"] = part.pop("additionalItems", True)
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(part.get(flag), bool):
                is_exclusive = part.pop(flag)
                if is_exclusive and bound in part:
                    part[flag] = part.pop(bound)

    def _restate(self, part: Schema) -> None:
        if "format" in part and self._is_unsupported(part, "format"):
            self._drop(part, "format")
        if "format" in part and "pattern" in part and self._is_unsupported(part, "pattern"):
            # zod spells an e-mail address out again, with lookaheads.
            del part["pattern"]
            self.relaxed.add("format's pattern")
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if "discriminator" in part and "oneOf" in part and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")
        if "anyOf" in part:
            part["anyOf"] = [branch for branch in part["anyOf"] if branch != {"not": {}}]
        if "propertyNames" in part:
            self._restate_names(part)

    def _restate_names(self, part: Schema) -> None:
        """Replace `propertyNames` by `properties` or `patternProperties`, if it can be."""
        names = {} if part["propertyNames"] is True else part["propertyNames"]
        names = resolve(self.schema, names["$ref"]) if "$ref" in names else names
        asked = names.keys() - {"type", "format", *ANNOTATIONS}
        values = part.get("additionalProperties", True)
        if asked and part.keys() & {"properties", "patternProperties"}:
            return
        if asked == {"enum"}:
            part["properties"] = dict.fromkeys(map(str, names["enum"]), values)
        elif asked == {"pattern"} and not self._is_unsupported(names, "pattern"):
            part["patternProperties"] = {names["pattern"]: values}
        elif asked:
            return
        if asked:
            part["additionalProperties"] = False
        self.relaxed.update(names.keys() & {"format"})
        del part["propertyNames"]

    def _is_unsupported(self, part: Schema, keyword: str) -> bool:
        value = part[keyword]
        if keyword == "$ref":
            with contextlib.suppress(*MALFORMED):
                return not isinstance(resolve(self.schema, value), dict | bool)
            return True
        if keyword in WITH_ONE:
            return not isinstance(value, dict | bool)
        if keyword in WITH_LIST:
            return not isinstance(value, list)
        if keyword in WITH_MAP:
            return not isinstance(value, dict)
        return keyword not in ANNOTATIONS and bool(self.problem({keyword: value}))

    def _drop(self, part: Schema, keyword: str) -> None:
        if keyword in part:
            del part[keyword]
            self.relaxed.add(keyword)
            if keyword == "patternProperties":
                part.pop("additionalProperties", None)

    def _drop_unknown(self, part: Schema) -> None:
        unsupported = [keyword for keyword in part if self._is_unsupported(part, keyword)]
        for keyword in unsupported:
            self._drop(part, keyword)

    def _loosen_one_of(self, part: Schema) -> None:
        if "oneOf" in part:
            part.setdefault("allOf", []).append({"anyOf": part["oneOf"]})
            self._drop(part, "oneOf")
