"""Shows a tool's whole schema in templates that list tools in a notation of their own.

Such a template knows a few keywords, and leaves out the rest or fails on it. It gets the schema in
those keywords as far as that goes, and what it still leaves out is added to the description.
"""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from backends.chat.schemas import MALFORMED, WITH_LIST, WITH_MAP, Schema, resolve, subschemas

# Renders a prompt with one tool, or gives nothing if the template fails.
RenderTool: TypeAlias = Callable[[Mapping[str, Any]], str]
_Path: TypeAlias = tuple[str, ...]

_NOTE = "More about its parameters, as JSON Schema: "
# Every notation shows these, or loses nothing without them.
_ALWAYS_SHOWN = ("type", "required", "nullable", "title", "$schema")
_OUTLINE = ("type", "properties", "items", "required", "description")
_DEFINITIONS = ("$defs", "definitions")
# Some templates take a property with one of these names for a keyword.
_KEYWORDS = (*_ALWAYS_SHOWN, *_OUTLINE, "enum", "default", "name")
# References can multiply a schema's size, so they are written out only up to these.
_MAX_GROWTH = 8
_MAX_REFERENCE_DEPTH = 16
# Digits only, so that a template's filters leave it whole.
_TAG = f"{secrets.randbits(40):013d}"
_TAGGED = re.compile(rf"{_TAG}(\d{{8}})")


def fully_shown(tool: Mapping[str, Any], render: RenderTool) -> Mapping[str, Any]:
    """Return a tool in a form of which the template leaves nothing out."""
    function = {"description": "", **tool["function"]}
    if not function.get("parameters"):
        return tool

    def rendered(parameters: Schema) -> str:
        return render({**tool, "function": function | {"parameters": parameters}})

    # List the richest schema that the template does not fail on.
    schema = _Restater(function["parameters"]).whole()
    listed = schema
    if not rendered(listed):
        listed = _outline(schema)
        if not rendered(listed):
            listed = {"type": "object", "properties": {}}

    paths: list[_Path] = []
    prompt = rendered(_tagged(listed, (), paths))
    shown = {paths[int(number)] for number in _TAGGED.findall(prompt)}
    hidden = _hidden(schema, (), shown)
    if hidden:
        note = _NOTE + json.dumps(hidden, ensure_ascii=False)
        function["description"] = " ".join(filter(None, [function["description"], note]))
    return {**tool, "function": function | {"parameters": listed}}


class _Restater:
    """Writes references out, and says "or null" as `nullable`."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._room = _MAX_GROWTH * len(json.dumps(root))

    def whole(self) -> Schema:
        rest = {key: value for key, value in self._root.items() if key not in _DEFINITIONS}
        schema: Schema = self._restated(rest, references=())
        if any("$ref" in part for part in subschemas(schema)):
            schema |= {key: self._root[key] for key in _DEFINITIONS if key in self._root}
        return schema

    def _restated(self, part: Any, references: tuple[str, ...]) -> Any:
        if not isinstance(part, dict):
            return part
        for keyword in ("allOf", "anyOf", "oneOf"):
            only_branch = _only_branch(part, keyword)
            if only_branch is not None:
                return self._restated(only_branch, references)
        target = self._target(part.get("$ref"), references)
        if target is not None:
            siblings = {key: value for key, value in part.items() if key != "$ref"}
            return self._restated(target | siblings, (*references, part["$ref"]))
        part = dict(part)
        if "const" in part and "enum" not in part:
            part["enum"] = [part.pop("const")]
        if part.get("type") == "object":
            # Without it, Gemma's template lists the object's keywords as its properties.
            part.setdefault("properties", {})
        for key, value in part.items():
            if key in WITH_MAP and isinstance(value, dict):
                part[key] = {
                    name: self._restated(inner, references) for name, inner in value.items()
                }
            elif key in WITH_LIST and isinstance(value, list):
                part[key] = [self._restated(inner, references) for inner in value]
            elif key in ("items", "additionalProperties"):
                part[key] = self._restated(value, references)
        return part

    def _target(self, reference: Any, references: tuple[str, ...]) -> Schema | None:
        """Return what a reference stands for, if it can be written out here."""
        is_pointer = isinstance(reference, str) and reference.startswith("#/")
        if not is_pointer or reference in references or len(references) > _MAX_REFERENCE_DEPTH:
            return None
        with contextlib.suppress(*MALFORMED):
            target = resolve(self._root, reference)
            if isinstance(target, dict) and self._room > 0:
                self._room -= len(json.dumps(target))
                return target
        return None


def _only_branch(part: Schema, keyword: str) -> Schema | None:
    """Return a schema without this combination, if that has just one branch besides null."""
    branches = part.get(keyword)
    if not isinstance(branches, list):
        return None
    others = [branch for branch in branches if branch != {"type": "null"}]
    if len(others) != 1 or not isinstance(others[0], dict):
        return None
    branch: Schema = others[0]
    siblings = {key: value for key, value in part.items() if key != keyword}
    if (branch.keys() & siblings.keys()) - {"title"}:
        return None
    merged = branch | siblings
    if len(branches) > 1:
        merged["nullable"] = True
    return merged


def _outline(part: Any) -> Any:
    """Return a schema with only the keywords that every template knows."""
    if not isinstance(part, dict):
        return {}
    outline = {key: part[key] for key in _OUTLINE if key in part}
    if "items" in outline:
        outline["items"] = _outline(outline["items"])
    if isinstance(outline.get("properties"), dict):
        outline["properties"] = {
            name: _outline(inner) for name, inner in part["properties"].items()
        }
    return outline


def _tagged(part: Any, path: _Path, paths: list[_Path]) -> Any:
    """Copy a schema, tagging each name and each value with the index of its path in `paths`."""

    def tag(*steps: str) -> str:
        paths.append(path + steps)
        return f"{_TAG}{len(paths) - 1:08d}"

    if not isinstance(part, dict):
        return part
    copy = dict(part)
    for key, value in part.items():
        if key == "properties" and isinstance(value, dict):
            copy[key] = {}
            for name, inner in value.items():
                inner = _tagged(inner, (*path, key, name), paths)
                if name in _KEYWORDS and isinstance(inner, dict):
                    inner["description"] = inner.get("description", "") + tag(key, name)
                    copy[key][name] = inner
                else:
                    copy[key][name + tag(key, name)] = inner
        elif key == "items":
            copy[key] = _tagged(value, (*path, key), paths)
        elif key == "enum" and isinstance(value, list):
            copy[key] = [*value, tag(key)]
        elif key not in (*_ALWAYS_SHOWN, *WITH_LIST, *WITH_MAP, "additionalProperties"):
            copy[key] = tag(key)
    return copy


def _hidden(part: Any, path: _Path, shown: set[_Path]) -> Schema:
    """Return a schema without what is at the paths that are `shown`."""
    if not isinstance(part, dict):
        return {}
    hidden: Schema = {}
    for key, value in part.items():
        inner_path = (*path, key)
        if key == "properties" and isinstance(value, dict):
            if properties := _hidden_properties(value, inner_path, shown):
                hidden[key] = properties
        elif key == "items" and isinstance(value, dict):
            if items := _hidden(value, inner_path, shown):
                hidden[key] = items
        elif inner_path not in shown and not _goes_without_saying(key, value):
            hidden[key] = value
    names = hidden.get("properties", ())
    has_new_names = any((*path, "properties", name) not in shown for name in names)
    if has_new_names and part.get("required"):
        hidden["required"] = part["required"]
    return hidden


def _hidden_properties(properties: Schema, path: _Path, shown: set[_Path]) -> Schema:
    hidden = {}
    for name, schema in properties.items():
        if (*path, name) not in shown:
            hidden[name] = schema
        elif rest := _hidden(schema, (*path, name), shown):
            hidden[name] = rest
    return hidden


def _goes_without_saying(keyword: str, value: Any) -> bool:
    if value is None or keyword in _ALWAYS_SHOWN:
        return True
    return keyword == "additionalProperties" and value in (True, False)
