"""The rules that all request bodies follow: null is absent, and a field is honoured, refused
or reported."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)

from backends.contract.errors import RequestError
from gateway.config.schema import Limits
from gateway.http.nearest import NEAREST

log = logging.getLogger("tidemill.request")


def _whole(value: Any) -> Any:
    """JSON does not tell 16.0 from 16."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole)]


def _stop_at_first_error(schema: Any) -> None:
    """pydantic would otherwise describe every wrong item, at a kilobyte each."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            _stop_at_first_error(part)


class WireModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", protected_namespaces=())
    # Fields that others define and we cannot honour, each with the values that ask for nothing.
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # Fields that do not change the answer and that we do not act on, in the same form.
    hints: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # Lists and objects of a whole body, each with the limit on its length and a word for its items.
    counted: ClassVar[Mapping[str, tuple[str, str]]] = {}
    # The limit on all the text of a whole body.
    text_limit: ClassVar[str] = "text_bytes"

    @classmethod
    def respelled(cls, document: dict[str, Any]) -> dict[str, Any]:
        """Returns a whole body with its fields' names as we spell them, before any is looked up."""
        return document

    @classmethod
    def media_in(cls, document: dict[str, Any]) -> Iterable[str]:
        """The strings of a body, not yet validated, that will be read as images or video."""
        return ()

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
        for name in cls.refused.keys() & present.keys():
            if present.pop(name) not in cls.refused[name]:
                raise unsupported(name, f"; use {NEAREST[name]}" if name in NEAREST else "")
        return present

    def strangers(self) -> Iterable[str]:
        """Its fields that nobody has defined."""
        return (name for name in self.model_extra or () if name not in self.hints)

    def ignored(self) -> Iterator[tuple[str, bool]]:
        """The paths of all fields that will have no effect, and whether each is a hint."""
        yield from ((name, False) for name in self.strangers())
        for name, idle in self.hints.items():
            if name in self.model_fields_set and getattr(self, name) not in idle:
                yield name, True
        for name in sorted(self.model_fields_set.difference(self.model_extra or ())):
            value = getattr(self, name)
            parts = value if isinstance(value, list) else [value]
            for part in parts if parts and isinstance(parts[0], WireModel) else ():
                yield from ((f"{name}.{path}", is_hint) for path, is_hint in part.ignored())


M = TypeVar("M", bound=WireModel)
T = TypeVar("T")


def unsupported(name: str, detail: str = "") -> RequestError:
    message = f"{name} is not supported by this server{detail}"
    return RequestError(message, param=name, code="unsupported_parameter")


def agreed(**given: T | None) -> T | None:
    """The value of a field that has several names."""
    named = [(name, value) for name, value in given.items() if value is not None]
    for name, value in named[1:]:
        if value != named[0][1]:
            raise RequestError(f"{named[0][0]} and {name} disagree", param=named[0][0])
    return named[0][1] if named else None


class UnknownFields:
    """Logs each name once, and stops before clients could fill the log or the memory."""

    _MOST = 256

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def note(self, names: Iterable[str]) -> None:
        for name in names:
            if name[:64] not in self._seen and len(self._seen) < self._MOST:
                self._seen.add(name[:64])
                log.warning("Ignoring the unknown request field %r", name[:64])


def check_at_most(count: int, limit: int, what: str, param: str, key: str | None = None) -> None:
    """Refuses a count past a limit. `key` is the limit's name, if that is not the field's."""
    if count > limit:
        message = f"{count} {what} exceed the limit of {limit} (limits.{key or param})"
        raise RequestError(message, param=param)


def parse(
    kind: type[M],
    document: dict[str, Any],
    limits: Limits,
    unknown: UnknownFields,
    note_ignored: Callable[[str], object] = len,
) -> M:
    for name, (limit, what) in kind.counted.items():
        if isinstance(given := document.get(name), list | dict):
            check_at_most(len(given), getattr(limits, limit), what, name, limit)
    try:
        body = kind.model_validate(document)
    except ValidationError as error:
        raise _explain(error, document) from None
    for path, is_hint in dict.fromkeys(body.ignored()):
        note_ignored(path)
        unknown.note(() if is_hint else [path])
    return body


def _explain(error: ValidationError, document: dict[str, Any]) -> RequestError:
    """A union fails once for each alternative; the one that got furthest says the most."""
    errors = error.errors(include_url=False, include_context=False, include_input=False)
    found = [(_path(each["loc"], each["type"], document), each["msg"]) for each in errors[:32]]
    path, reason = max(found, key=lambda each: len(each[0]))
    where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")
    return RequestError(
        f"{where[:200]}: {reason[:300]}", param=str(path[0])[:200] if path else None
    )


def _path(location: tuple[int | str, ...], kind: str, node: Any) -> list[int | str]:
    """pydantic's location without the names of union members."""
    path: list[int | str] = []
    for key in location:
        if (isinstance(node, dict) and key in node) or (
            isinstance(node, list) and type(key) is int
        ):
            path.append(key)
            node = node[key]  # type: ignore[index]
    return [*path, location[-1]] if kind == "missing" and path[-1:] != [location[-1]] else path
