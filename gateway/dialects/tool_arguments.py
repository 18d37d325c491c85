"""The arguments of a tool call as an object, for APIs that do not carry them as text."""

from __future__ import annotations

import re

import orjson
import pydantic_core

from gateway.http.documents import Json


def arguments_so_far(text: str) -> Json:
    """Parse the arguments of a tool call that may have been cut off."""
    try:
        arguments = pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def is_whole_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except ValueError:
        return False


def arguments_object(text: str) -> orjson.Fragment:
    """Return the arguments as JSON on one line."""
    if is_whole_object(text):
        # As the model wrote them, since orjson cannot write every integer.
        return orjson.Fragment(re.sub(r"[\r\n]", " ", text))
    return orjson.Fragment(pydantic_core.to_json(arguments_so_far(text), inf_nan_mode="null"))
