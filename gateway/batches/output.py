"""The file of replies. Its rows are in the requests' order, so it is its own record of progress."""

from __future__ import annotations

import asyncio
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import orjson

from backends.contract.errors import StartupError
from gateway.batches.origins import Origin
from gateway.batches.rows import ID_PREFIX, Row

# Rows of version 1 have no key `tidemill`, and so do not say what made them.
VERSION = 2
_ROW_START = b'{"id":"' + ID_PREFIX.encode()


@dataclass
class Tally:
    rows: int = 0
    errors: int = 0


def result_of(
    row: Row, status: int, body: Any, ignored: str | None, origin: Origin | None
) -> dict[str, Any]:
    """Return the output row for a reply."""
    response = {"status_code": status, "request_id": row.id, "body": body}
    if status != 200:
        error = body["error"]
        return failure_of(row, error["message"], error.get("code") or error["type"], response)
    # They would make each run's file differ.
    body.pop("timings", None)
    if ignored:
        response["ignored"] = ignored
    result = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": None}
    if origin:
        result["tidemill"] = {"version": VERSION, **asdict(origin)}
    return result


def failure_of(row: Row, message: str, code: str, response: Any = None) -> dict[str, Any]:
    """Return the output row for an error."""
    error = {"code": code, "message": message, "line": row.line}
    return {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}


def _has_failed(result: dict[str, Any]) -> bool:
    return result.get("error") is not None


def _parse(line: bytes) -> dict[str, Any]:
    return dict(orjson.loads(line.decode("utf-8-sig")))


class Output:
    """The open, locked file of replies."""

    def __init__(self, path: Path, opened: ExitStack) -> None:
        self._path = path
        self._opened = opened
        self._file = self._open(path, "ab")
        self.tally = Tally()
        # What made the replies of earlier runs.
        self.origins: set[Origin] = set()
        self.unattributed_rows = 0

    def catch_up(self, rows: Iterator[Row], *, retries: bool = False) -> None:
        """Take from `rows` those that an earlier run has answered.

        With `retries`, a row that failed may have been corrected in the input since.
        """
        if not self._path.is_file():
            return
        with self._path.open("rb") as earlier:
            for line in earlier:
                if not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)]):
                    # The run was killed while it wrote this.
                    self._file.truncate(earlier.tell() - len(line))
                elif line.strip():
                    self._take_earlier(line, next(rows, None), retries=retries)

    def write(self, result: dict[str, Any]) -> None:
        self._file.write(orjson.dumps(result) + b"\n")
        self._file.flush()
        self._count(result)

    def failed_among(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Yield the rows whose earlier reply is an error."""
        with self._path.open("rb") as earlier:
            lines = (line for line in earlier if line.strip())
            for line, row in zip(lines, rows, strict=False):
                if _has_failed(_parse(line)):
                    yield row

    @contextmanager
    def replacing_failures(self) -> Iterator[Callable[[dict[str, Any]], None]]:
        """Give a function that puts a result in the place of the next failed row.

        It writes a copy, so that a crash loses none of the earlier replies.
        """
        path = self._path.resolve()
        copy_path = path.with_name(f".{path.name}.part")
        copy = self._open(copy_path, "wb")
        shutil.copymode(path, copy_path)
        earlier = self._opened.enter_context(path.open("rb"))

        def replace_next(result: dict[str, Any]) -> None:
            for line in earlier:
                if line.strip() and _has_failed(_parse(line)):
                    break
                copy.write(line)
            copy.write(orjson.dumps(result) + b"\n")
            if not _has_failed(result):
                self.tally.errors -= 1

        def commit() -> None:
            shutil.copyfileobj(earlier, copy)
            copy.flush()
            os.fsync(copy.fileno())
            copy_path.replace(path)
            self._file = copy

        try:
            yield replace_next
            commit()
        except (StartupError, asyncio.CancelledError):
            # The job has stopped between two rows, so what it has done is sound.
            commit()
            raise
        finally:
            copy_path.unlink(missing_ok=True)

    def _open(self, path: Path, mode: Literal["ab", "wb"]) -> BinaryIO:
        file = self._opened.enter_context(path.open(mode))
        if path.is_file():
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    def _count(self, result: dict[str, Any]) -> None:
        self.tally.rows += 1
        if _has_failed(result):
            self.tally.errors += 1

    def _take_earlier(self, line: bytes, row: Row | None, *, retries: bool) -> None:
        """Count a line of an earlier run, which must be the reply to `row`."""
        place = f"row {self.tally.rows + 1} of {self._path}"
        try:
            result = _parse(line)
            may_differ = retries and _has_failed(result) and line.startswith(_ROW_START)
            belongs = row is not None and (result["id"] == row.id or may_differ)
            origin = _origin_of(result, place)
        except (ValueError, LookupError, TypeError):
            belongs = False
        if not belongs:
            raise StartupError(
                f"{place} is not this model's reply to that row of the input; "
                "delete the file, or name another"
            )
        self._count(result)
        if origin:
            self.origins.add(origin)
        elif not _has_failed(result):
            self.unattributed_rows += 1


def _origin_of(result: dict[str, Any], place: str) -> Origin | None:
    if "tidemill" not in result:
        return None
    fields = dict(result["tidemill"])
    version = fields.pop("version")
    if version != VERSION:
        raise StartupError(f"{place} has version {version}; this release reads up to {VERSION}")
    return Origin(**fields)


@contextmanager
def opened_output(path: Path) -> Iterator[Output]:
    try:
        with ExitStack() as opened:
            yield Output(path, opened)
    except BlockingIOError as error:
        raise StartupError(f"another job is writing {path}") from error
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error
