"""Builds a settings dataclass from a table, or says in one line what is wrong with it."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from decimal import Decimal
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from backends.contract.errors import StartupError

T = TypeVar("T")
# These may be written as 4k. As in vLLM, capitals are powers of two.
TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens", "max_tokens_cap")
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_SHORT_COUNT = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([kmKM])", re.ASCII)


def normalise_keys(table: object, where: str) -> dict[str, Any]:
    """Return a table with keys such as `Max-Model-Len` spelled as `max_model_len`."""
    if not isinstance(table, Mapping):
        raise StartupError(f"{where} must be a table")
    normal: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name in normal:
            raise StartupError(f"{where} sets {name!r} twice")
        normal[name] = value
    return normal


def refuse_unknown(keys: Collection[str], known: Collection[str], where: str) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(sorted(known))}"
            raise StartupError(f"{where} has the unknown key {key!r}; {hint}")


def field_names(kind: type[Any]) -> set[str]:
    return {setting.name for setting in fields(kind) if "is_internal" not in setting.metadata}


def build(kind: type[T], table: Mapping[str, Any], where: str) -> T:
    """Build a settings dataclass from a table. `where` starts each message."""
    refuse_unknown(table, field_names(kind), where)
    hints = get_type_hints(kind)
    try:
        values = {key: _coerce(key, value, hints[key]) for key, value in table.items()}
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise StartupError(f"{where}: {_first_problem(error)}") from error
    except StartupError as error:
        raise StartupError(f"{where}: {error}") from error


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    if not problem["loc"]:
        return problem["msg"]
    name = str(problem["loc"][0])
    message = f"{name}: {problem['msg']}"
    is_secret = name.endswith("key")
    if is_secret or problem["type"] == "missing":
        return message
    return f"{message}, not {problem['input']!r:.60}"


def _coerce(key: str, value: Any, hint: Any) -> Any:
    """Convert what pydantic would not: nested tables, counts such as 4k, and collections."""
    options = get_args(hint) or (hint,)
    if isinstance(value, bool) and bool not in options and Any not in options:
        raise StartupError(f"{key} cannot be true or false")
    if isinstance(hint, type) and is_dataclass(hint):
        return build(hint, normalise_keys(value, key), key)
    if key in TOKEN_COUNTS:
        short = _SHORT_COUNT.fullmatch(str(value).strip())
        if short:
            return int(Decimal(short[1]) * _MULTIPLES[short[2]])
    if isinstance(value, str) and get_origin(hint) is tuple:
        return (value,)
    if isinstance(value, str) and get_origin(hint) is dict:
        try:
            return json.loads(value)
        except ValueError as error:
            raise StartupError(f"{key} must be a JSON object: {error}") from error
    return value
