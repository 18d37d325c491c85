"""OpenAI's error object."""

from __future__ import annotations

from typing import Any

from backends.contract.errors import RequestError
from gateway.dialects.dialect import ErrorShape


def _render(error: RequestError) -> dict[str, Any]:
    fields = {"message": str(error), "type": error.kind, "param": error.param, "code": error.code}
    return {"error": fields}


def _schema() -> dict[str, Any]:
    text = {"type": "string"}
    optional = {"anyOf": [text, {"type": "null"}]}
    fields = {"message": text, "type": text, "param": optional, "code": optional}
    error = {
        "type": "object",
        "description": "`message`, `type`, `code`, and in `param` the field at fault.",
        "properties": fields,
        "required": list(fields),
    }
    return {"type": "object", "properties": {"error": error}, "required": ["error"]}


ERRORS = ErrorShape(_render, "Error", "An error, in OpenAI's shape.", _schema())
