"""Go's JSON decoder ignores the case of field names, and clients of Ollama rely on that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from gateway.http.fields import WireModel

_Structs: TypeAlias = Mapping[str, "_Structs"]
# The fields that hold Go structs, or lists of them. Other objects are maps, whose keys have case.
_STRUCTS: _Structs = {"messages": {"tool_calls": {"function": {}}}, "tools": {"function": {}}}


class GoBody(WireModel):
    """A body whose field names may have any case."""

    @classmethod
    def respelled(cls, document: dict[str, Any]) -> dict[str, Any]:
        return _in_lower_case(document, _STRUCTS)


def _in_lower_case(struct: dict[str, Any], inner: _Structs) -> dict[str, Any]:
    fields = {name.lower(): value for name, value in struct.items()}
    for name in inner.keys() & fields.keys():
        value = fields[name]
        if isinstance(value, dict):
            fields[name] = _in_lower_case(value, inner[name])
        elif isinstance(value, list):
            fields[name] = [
                _in_lower_case(item, inner[name]) if isinstance(item, dict) else item
                for item in value
            ]
    return fields
