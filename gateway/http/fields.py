"""Rules for all bodies: null is absent, and a field is honoured, refused or reported."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)

from backends.contract.errors import RequestError
from backends.contract.sender import IgnoredFields
from gateway.config.schema import Limits
from gateway.http.attachments import AttachmentField
from gateway.http.documents import Json
from gateway.http.nearest import NEAREST

log = logging.getLogger("tidemill.request")


def _whole(value: Any) -> Any:
    """Turn a whole float into an integer, since JSON does not tell 16.0 from 16."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole)]


def _stop_at_first_error(schema: Any) -> None:
    """Change a core schema so that pydantic describes one wrong item, not all at 1 KiB each."""
    if isinstance(schema, list):
        for part in schema:
            _stop_at_first_error(part)
    elif isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for part in schema.values():
            _stop_at_first_error(part)


class Counted(NamedTuple):
    """Bounds the length of a field."""

    # The key in `Limits`.
    limit: str
    # What an error calls the field's items.
    noun: str


class WireModel(BaseModel):
    """A request's body, or an object inside one."""

    model_config = ConfigDict(strict=True, extra="allow", protected_namespaces=())
    # Fields that others define and we cannot honour, each with the values that ask for nothing.
    # With no such value, the field is always refused.
    refused_unless: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # Fields that do not change the answer and that we do not act on, in the same form.
    reported_unless: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # The lists and objects of a whole body whose length has a limit.
    counted: ClassVar[Mapping[str, Counted]] = {}
    # The limit on all the text of a whole body.
    text_limit: ClassVar[str] = "text_bytes"
    # Where a whole body has images, videos and files, which are no text.
    attachments: ClassVar[Sequence[AttachmentField]] = ()

    @classmethod
    def respelled(cls, document: Json) -> Json:
        """Return a whole body with its fields' names as we spell them, before any is looked up."""
        return document

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        present = {name: value for name, value in data.items() if value is not None}
        for name in cls.refused_unless.keys() & present.keys():
            if present.pop(name) not in cls.refused_unless[name]:
                advice = f"; use {NEAREST[name]}" if name in NEAREST else ""
                raise unsupported(name, advice)
        return present

    def unknown_fields(self) -> Iterable[str]:
        """Return the names of its fields that nobody has defined."""
        return (name for name in self.model_extra or () if name not in self.reported_unless)

    def ignored_fields(self) -> Iterator[tuple[str, bool]]:
        """Yield the path of each field that will have no effect, and whether it is a hint."""
        for name in self.unknown_fields():
            yield name, False
        for name, idle_values in self.reported_unless.items():
            if name in self.model_fields_set and getattr(self, name) not in idle_values:
                yield name, True
        for name in sorted(self.model_fields_set.difference(self.model_extra or ())):
            for model in _models_in(getattr(self, name)):
                for path, is_hint in model.ignored_fields():
                    yield f"{name}.{path}", is_hint


def _models_in(value: Any) -> list[WireModel]:
    if isinstance(value, WireModel):
        return [value]
    # A long list of token ids is not looked through.
    if isinstance(value, list) and value and isinstance(value[0], WireModel):
        return value
    return []


M = TypeVar("M", bound=WireModel)
T = TypeVar("T")


def unsupported(name: str, detail: str = "") -> RequestError:
    """Return the refusal of a field that we cannot honour."""
    message = f"{name} is not supported by this server{detail}"
    return RequestError(message, param=name, code="unsupported_parameter")


def agreed(**given: T | None) -> T | None:
    """Return the value of a field that has several names, or refuse if they disagree."""
    named = [(name, value) for name, value in given.items() if value is not None]
    if not named:
        return None
    first_name, first_value = named[0]
    for name, value in named[1:]:
        if value != first_value:
            raise RequestError(f"{first_name} and {name} disagree", param=first_name)
    return first_value


class UnknownFieldLog:
    """Logs each unknown field once, and stops before clients could fill the log or the memory."""

    _MOST = 256

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def add(self, name: str) -> None:
        name = name[:64]
        if name not in self._seen and len(self._seen) < self._MOST:
            self._seen.add(name)
            log.warning("Ignoring the unknown request field %r", name)


def check_at_most(count: int, limit: int, what: str, param: str, key: str | None = None) -> None:
    """Refuse a count past a limit. `key` is the limit's name, if that is not the field's."""
    if count > limit:
        message = f"{count} {what} exceed the limit of {limit} (limits.{key or param})"
        raise RequestError(message, param=param)


def check_counts(model_type: type[WireModel], fields: Json, limits: Limits) -> None:
    """Refuse a field that has more items than the limit that the model's `counted` names."""
    for name, (limit, what) in model_type.counted.items():
        given = fields.get(name)
        if isinstance(given, list | dict):
            check_at_most(len(given), getattr(limits, limit), what, name, limit)


def validate(
    body_type: type[M],
    document: Json,
    limits: Limits,
    unknown_fields: UnknownFieldLog,
    ignored: IgnoredFields,
) -> M:
    """Return the body model of a document, and record the fields that will have no effect."""
    # Before pydantic looks at each of their items.
    check_counts(body_type, document, limits)
    try:
        body = body_type.model_validate(document)
    except ValidationError as error:
        raise _explain(error, document) from None
    for path, is_hint in dict.fromkeys(body.ignored_fields()):
        ignored.add(path)
        if not is_hint:
            unknown_fields.add(path)
    return body


def _explain(error: ValidationError, document: Json) -> RequestError:
    """Turn pydantic's errors into one refusal that names the field."""
    errors = error.errors(include_url=False, include_context=False, include_input=False)[:32]
    paths = [_path(details["loc"], details["type"], document) for details in errors]
    # A union fails once for each alternative; the one that got furthest says the most.
    path = max(paths, key=len)
    reason = errors[paths.index(path)]["msg"]
    where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")
    param = str(path[0])[:200] if path else None
    return RequestError(f"{where[:200]}: {reason[:300]}", param=param)


def _path(location: tuple[int | str, ...], error_type: str, node: Any) -> list[int | str]:
    """Return pydantic's location of an error, without the names of union members."""
    path: list[int | str] = []
    for key in location:
        is_key = isinstance(node, dict) and key in node
        is_index = isinstance(node, list) and type(key) is int
        if is_key or is_index:
            path.append(key)
            node = node[key]
    if error_type == "missing" and path[-1:] != [location[-1]]:
        path.append(location[-1])
    return path
