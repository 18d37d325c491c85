"""Small pieces of llguidance's Lark syntax."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

ANYTHING = "/(?s:.*)/"
# One fixed layout: with free whitespace a model can stall in it for ever.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(option.strip() or '""' for option in options) + ")"


def json_grammar(
    name: str, schema: Mapping[str, Any], layout: Mapping[str, Any] = JSON_LAYOUT
) -> dict[str, Any]:
    return {"name": name, "json_schema": {**schema, "x-guidance": layout}}
