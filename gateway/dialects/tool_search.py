"""Tools that stay out of the prompt's list until a search finds them.

A found tool is described in the search's result. Adding it to the list would change the start of
the prompt, and lose the cached prefix.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

import orjson

from backends.contract.request import Tools
from gateway.http.documents import Json


def with_deferred(tools: Tools | None, names: Collection[str]) -> Tools | None:
    """Take the named tools off the list. They can still be called, and a forced one stays."""
    if tools is None:
        return None
    listed = []
    deferred = []
    for tool in tools.definitions:
        name = tool["function"]["name"]
        if name in names and name != tools.only:
            deferred.append(tool)
        else:
            listed.append(tool)
    # With an empty list, a template would not tell the model how to call anything.
    return replace(tools, definitions=listed, deferred=deferred) if listed else tools


def describe_found(definitions: Iterable[Json]) -> str:
    """Write what the model reads as the result of a search."""
    lines = [
        f"You can now call this function: {orjson.dumps(tool['function']).decode()}"
        for tool in definitions
    ]
    return "\n".join(lines) or "No functions were found."
