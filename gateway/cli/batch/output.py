"""The file of replies. Its rows are in the requests' order, so it is its own record of progress."""

from __future__ import annotations

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from backends.contract.errors import StartupError
from gateway.cli.batch.rows import ID_PREFIX, Row

_ROW_START = b'{"id":"' + ID_PREFIX.encode()


@dataclass
class Tally:
    rows: int = 0
    errors: int = 0


def result_of(row: Row, status: int, body: Any, ignored: str | None) -> dict[str, Any]:
    response = {"status_code": status, "request_id": row.id, "body": body}
    if status != 200:
        error = body["error"]
        return failure_of(row, error["message"], error.get("code") or error["type"], response)
    # They would make each run's file differ.
    body.pop("timings", None)
    response |= {"ignored": ignored} if ignored else {}
    return {"id": row.id, "custom_id": row.custom_id, "response": response, "error": None}


def failure_of(row: Row, message: str, code: str, response: Any = None) -> dict[str, Any]:
    error = {"code": code, "message": message, "line": row.line}
    return {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}


class Output:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self.tally = path, file, Tally()

    def catch_up(self, rows: Iterator[Row]) -> None:
        """Takes from `rows` those that an earlier run has answered."""
        if not self._path.is_file():
            return
        with self._path.open("rb") as earlier:
            for line in earlier:
                if not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)]):
                    # The run was killed while it wrote this.
                    self._file.truncate(earlier.tell() - len(line))
                elif line.strip():
                    self._count(self._checked(line, next(rows, None)))

    def write(self, result: dict[str, Any]) -> None:
        self._file.write(orjson.dumps(result) + b"\n")
        self._file.flush()
        self._count(result)

    def _count(self, result: dict[str, Any]) -> None:
        self.tally.rows += 1
        self.tally.errors += result.get("error") is not None

    def _checked(self, line: bytes, row: Row | None) -> dict[str, Any]:
        try:
            result: dict[str, Any] = orjson.loads(line.decode("utf-8-sig"))
            if row and result["id"] == row.id:
                return result
        except (ValueError, LookupError, TypeError):
            pass
        raise StartupError(
            f"row {self.tally.rows + 1} of {self._path} is not this model's reply to that row of "
            "the input; delete the file, or name another"
        )


@contextmanager
def opened_output(path: Path) -> Iterator[Output]:
    try:
        with path.open("ab") as file:
            if path.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Output(path, file)
    except BlockingIOError as error:
        raise StartupError(f"another job is writing {path}") from error
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error
