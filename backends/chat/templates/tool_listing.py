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
_MOST_GROWTH = 8
_DEEPEST_REFERENCE = 16
# Digits only, so that a template's filters leave it whole.
_TAG = f"{secrets.randbits(40):013d}"
_TAGGED = re.compile(rf"{_TAG}(\d{{8}})")


def fully_shown(tool: Mapping[str, Any], render: RenderTool) -> Mapping[str, Any]:
    """The tool in a form of which the template leaves nothing out."""
    function = {"description": "", **tool["function"]}
    if not function.get("parameters"):
        return tool

    def rendered(parameters: Schema) -> str:
        return render({**tool, "function": function | {"parameters": parameters}})

    schema = _Restater(function["parameters"]).whole()
    simplest = {"type": "object", "properties": {}}
    listed = next(filter(rendered, (schema, _outline(schema))), simplest)
    paths: list[_Path] = []
    numbers = _TAGGED.findall(rendered(_tagged(listed, (), paths)))
    if hidden := _hidden(schema, (), {paths[int(number)] for number in numbers}):
        note = _NOTE + json.dumps(hidden, ensure_ascii=False)
        function["description"] = " ".join(filter(None, [function["description"], note]))
    return {**tool, "function": function | {"parameters": listed}}


class _Restater:
    """Writes references out, and says "or null" as `nullable`."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._room = _MOST_GROWTH * len(json.dumps(root))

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
            if (only := _only_branch(part, keyword)) is not None:
                return self._restated(only, references)
        if (target := self._target(part.get("$ref"), references)) is not None:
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
                part[key] = {name: self._restated(each, references) for name, each in value.items()}
            elif key in WITH_LIST and isinstance(value, list):
                part[key] = [self._restated(each, references) for each in value]
            elif key in ("items", "additionalProperties"):
                part[key] = self._restated(value, references)
        return part

    def _target(self, reference: Any, references: tuple[str, ...]) -> Schema | None:
        """What a reference stands for, if it can be written out here."""
        is_pointer = isinstance(reference, str) and reference.startswith("#/")
        if not is_pointer or reference in references or len(references) > _DEEPEST_REFERENCE:
            return None
        with contextlib.suppress(*MALFORMED):
            target = resolve(self._root, reference)
            if isinstance(target, dict) and self._room > 0:
                self._room -= len(json.dumps(target))
                return target
        return None


def _only_branch(part: Schema, keyword: str) -> Schema | None:
    """The part without this combination, if it has one branch besides null."""
    branches = part.get(keyword)
    if not isinstance(branches, list):
        return None
    others = [each for each in branches if each != {"type": "null"}]
    siblings = {key: value for key, value in part.items() if key != keyword}
    if len(others) != 1 or not isinstance(others[0], dict):
        return None
    if others[0].keys() & siblings.keys() - {"title"}:
        return None
    return others[0] | siblings | ({"nullable": True} if len(branches) > 1 else {})


def _outline(part: Any) -> Any:
    if not isinstance(part, dict):
        return {}
    outline = {key: part[key] for key in _OUTLINE if key in part}
    if "items" in outline:
        outline["items"] = _outline(outline["items"])
    if isinstance(outline.get("properties"), dict):
        outline["properties"] = {name: _outline(each) for name, each in part["properties"].items()}
    return outline


def _tagged(part: Any, path: _Path, paths: list[_Path]) -> Any:
    """A copy in which each name and each keyword's value has the number of its path in `paths`."""

    def tag(*steps: str) -> str:
        paths.append(path + steps)
        return f"{_TAG}{len(paths) - 1:08d}"

    if not isinstance(part, dict):
        return part
    copy = dict(part)
    for key, value in part.items():
        if key == "properties" and isinstance(value, dict):
            copy[key] = {}
            for name, each in value.items():
                each = _tagged(each, (*path, key, name), paths)
                if name in _KEYWORDS and isinstance(each, dict):
                    each["description"] = each.get("description", "") + tag(key, name)
                    copy[key][name] = each
                else:
                    copy[key][name + tag(key, name)] = each
        elif key == "items":
            copy[key] = _tagged(value, (*path, key), paths)
        elif key == "enum" and isinstance(value, list):
            copy[key] = [*value, tag(key)]
        elif key not in (*_ALWAYS_SHOWN, *WITH_LIST, *WITH_MAP, "additionalProperties"):
            copy[key] = tag(key)
    return copy


def _hidden(part: Any, path: _Path, shown: set[_Path]) -> Schema:
    """The schema without what is at the paths that are `shown`."""
    if not isinstance(part, dict):
        return {}
    hidden: Schema = {}
    for key, value in part.items():
        if key == "properties" and isinstance(value, dict):
            inner = {}
            for name, each in value.items():
                if (*path, key, name) not in shown:
                    inner[name] = each
                elif rest := _hidden(each, (*path, key, name), shown):
                    inner[name] = rest
        elif key == "items" and isinstance(value, dict):
            inner = _hidden(value, (*path, key), shown)
        else:
            says_nothing = value is None or (
                key == "additionalProperties" and value in (True, False)
            )
            if not (says_nothing or key in _ALWAYS_SHOWN or (*path, key) in shown):
                hidden[key] = value
            continue
        if inner:
            hidden[key] = inner
    has_new_names = any(
        (*path, "properties", name) not in shown for name in hidden.get("properties", ())
    )
    if has_new_names and part.get("required"):
        hidden["required"] = part["required"]
    return hidden
