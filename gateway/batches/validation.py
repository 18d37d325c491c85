"""Checks a batch's file before any row runs. As at OpenAI, one malformed row fails the batch."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from backends.contract.errors import NotFoundError, StartupError
from backends.text.files import open_text
from gateway.batches.records import Batch, batch_error
from gateway.batches.rows import Row, read_rows
from gateway.config.schema import Limits
from gateway.serving.catalog import Catalog

_MOST_ERRORS = 100
_MOST_MODELS = 64
# Blank lines take time too, and a file could have hundreds of millions.
_LINES_PER_ROW = 10
# The most that the report of an unanswered row takes, beside its `custom_id`.
_REPORT_BYTES = 256


@dataclass
class Survey:
    """What one pass over a file has found."""

    rows: int = 0
    reserved_bytes: int = 0
    # Each model as the rows spell it, with the first line that does.
    models: dict[str, int] = field(default_factory=dict)
    errors: list[dict[str, Any]] = field(default_factory=list)


def rows_of(batch: Batch, path: Path, limits: Limits) -> Generator[Row]:
    return read_rows(path, batch.id, [batch.endpoint], limits, batch.default_model)


def only_model(catalog: Catalog) -> str | None:
    """Return the model for rows that name none. Among several, a reload could change the first."""
    names = {entry.name for entry in catalog.entries}
    return names.pop() if len(names) == 1 else None


def survey(batch: Batch, path: Path, limits: Limits) -> Survey:
    """Read a batch's file. This takes long, and is for a thread."""
    most_lines = _LINES_PER_ROW * limits.batch_rows
    try:
        if _count_lines(path) > most_lines:
            limit = f"{most_lines} lines ({_LINES_PER_ROW} times limits.batch_rows)"
            return _refusal("too_many_rows", f"the file has over {limit}, blank ones included")
        with closing(rows_of(batch, path, limits)) as rows:
            return _survey_rows(rows, limits.batch_rows)
    except (StartupError, UnicodeError):
        # Its own message has the server's path.
        return _refusal("invalid_file", "the file cannot be read as text; save it as UTF-8")


def conclude(batch: Batch, found: Survey, catalog: Catalog) -> None:
    """Find the rows' models, and put the batch in progress or fail it."""
    batch.errors = found.errors
    models = set()
    for name, line in found.models.items():
        try:
            models.add(catalog.resolve(name))
        except NotFoundError as error:
            batch.errors.append(batch_error("model_not_found", str(error), line))
    if batch.errors:
        batch.errors.sort(key=lambda error: error["line"] or 0)
        batch.reach("failed")
        return
    batch.models = sorted(models)
    batch.total = found.rows
    batch.reserved_bytes = found.reserved_bytes
    batch.reach("in_progress")


def _refusal(code: str, message: str) -> Survey:
    return Survey(errors=[batch_error(code, message)])


def _count_lines(path: Path) -> int:
    with open_text(path) as file:
        return sum(piece.count("\n") for piece in iter(partial(file.read, 1 << 20), ""))


def _survey_rows(rows: Iterable[Row], most_rows: int) -> Survey:
    found = Survey()
    for row in rows:
        if found.rows == most_rows:
            message = f"the file has over {most_rows} rows (limits.batch_rows)"
            return _refusal("too_many_rows", message)
        _note(found, row)
        if len(found.errors) == _MOST_ERRORS:
            break
    if not found.rows:
        return _refusal("empty_file", "the file has no rows")
    return found


def _note(found: Survey, row: Row) -> None:
    found.rows += 1
    found.reserved_bytes += _REPORT_BYTES + len(orjson.dumps(row.custom_id))
    if row.fault:
        fault = row.fault
    elif row.model is None:
        fault = "body.model must be the name of a model"
    elif row.model not in found.models and len(found.models) == _MOST_MODELS:
        fault = f"a batch may name at most {_MOST_MODELS} models"
    else:
        found.models.setdefault(row.model, row.line)
        return
    found.errors.append(batch_error("invalid_row", fault, row.line))
