"""Reads a batch's requests, one line at a time."""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from backends.contract.errors import RequestError, StartupError
from backends.text.files import open_text
from gateway.config.schema import Limits
from gateway.http.documents import count_values, parse_object

# The routes that a row may name.
URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/decisions",
    "/v1/systemone",
    "/classify",
    "/v1/classify",
    "/score",
    "/v1/score",
    "/pooling",
)
ID_PREFIX = "batch_req_"
# More than any served name has.
_LONGEST_MODEL = 4096
_KEYS = {"custom_id", "method", "url", "body"}


@dataclass(frozen=True)
class Row:
    """One request of a batch. If it is malformed, `fault` says how."""

    line: int
    # A hash of its content, so that a job which goes on can tell whether it is the same job.
    id: str
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    model: str | None = None
    fault: str | None = None


def lines_of(path: Path, longest: int) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers.

    A line of over `longest` characters is cut one character after that.
    """
    if path.exists() and not path.is_file():
        raise StartupError(f"{path} must be a plain file, since it is read more than once")
    try:
        with open_text(path) as file:
            chunks = iter(partial(file.readline, longest + 1), "")
            for number, line in enumerate(chunks, 1):
                rest = line
                while not rest.endswith("\n"):
                    rest = next(chunks, "\n")
                # Files that were joined have a byte order mark each.
                if line.strip("\ufeff \t\n"):
                    yield number, line.removeprefix("\ufeff").removesuffix("\n")
    except UnicodeError as error:
        raise StartupError(f"{path} is not text; save it as UTF-8") from error


def read_rows(
    path: Path, job: str, urls: Collection[str], limits: Limits, default_model: str | None = None
) -> Generator[Row]:
    """Yield a file's rows. `job` names what else the replies depend on."""
    # On disk, so that memory does not grow with the file.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY)")
        for count, (number, line) in enumerate(lines_of(path, limits.body_bytes)):
            digest = hashlib.sha256(f"{job} {count} {line.strip()}".encode(errors="replace"))
            row = Row(number, ID_PREFIX + digest.hexdigest()[:32])
            try:
                document = _document(line, limits)
                row = replace(row, custom_id=_custom_id(document))
                insertion = seen.execute("INSERT OR IGNORE INTO ids VALUES (?)", [row.custom_id])
                if not insertion.rowcount:
                    raise RequestError("an earlier row has the same custom_id")
                _check(document, urls)
                body = document["body"]
                if default_model and body.get("model") is None:
                    body["model"] = default_model
                row = replace(row, url=document["url"], body=orjson.dumps(body), model=_model(body))
            except (RequestError, orjson.JSONEncodeError) as error:
                row = replace(row, fault=str(error))
            yield row


def _document(line: str, limits: Limits) -> dict[str, Any]:
    if len(line) > limits.body_bytes:
        limit = f"{limits.body_bytes} bytes (limits.body_bytes)"
        raise RequestError(f"the row is longer than the limit of {limit}")
    try:
        raw = line.encode()
    except UnicodeEncodeError:
        raise RequestError("the row is not UTF-8 text") from None
    count_values(raw, limits)
    return parse_object(raw, limits)


def _custom_id(document: dict[str, Any]) -> str:
    custom_id = document.get("custom_id")
    if not isinstance(custom_id, str):
        raise RequestError("custom_id must be a string")
    return custom_id


def _model(body: dict[str, Any]) -> str | None:
    model = body.get("model")
    return model[:_LONGEST_MODEL] if isinstance(model, str) else None


def _check(document: dict[str, Any], urls: Collection[str]) -> None:
    if others := document.keys() - _KEYS:
        raise RequestError(f"{min(others)!r:.60} is no key of a row; a request's fields go in body")
    if str(document.get("method", "POST")).upper() != "POST":
        raise RequestError("method must be POST")
    if str(document.get("url")) not in urls:
        raise RequestError(f"url must be one of {', '.join(urls)}")
    body = document.get("body")
    if not isinstance(body, dict):
        raise RequestError("body must be an object")
    if body.get("stream"):
        raise RequestError("a row cannot be streamed")
