"""What the store knows about a file and a batch. A change here changes the store's format."""

from __future__ import annotations

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

ENDINGS = ("completed", "failed", "expired", "cancelled")


def new_id(prefix: str) -> str:
    """Return an id that sorts by time, so that a list can go on after one that is deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


def batch_error(code: str, message: str, line: int | None = None) -> dict[str, Any]:
    """Return an entry of a batch's `errors`."""
    return {"code": code, "message": message, "param": None, "line": line}


@dataclass(frozen=True)
class StoredFile:
    id: str
    client_id: str
    filename: str
    purpose: str
    size: int
    created_at: int
    expires_at: int


@dataclass
class Batch:
    id: str
    client_id: str
    endpoint: str
    input_file_id: str
    created_at: int
    # When it ends, even if rows are left.
    expires_at: int
    # How long its files of results are kept.
    output_seconds: int
    metadata: dict[str, str] | None = None
    # A server must have all of these to run it.
    models: list[str] = field(default_factory=list)
    # For the rows that name none.
    default_model: str | None = None
    # Room that is set aside to report each row as unanswered.
    reserved_bytes: int = 0
    # Its key's share of the room when it was made. Other keys' later files do not shrink that.
    promised_bytes: int = 0

    status: str = "validating"
    # When it reached each status.
    reached_at: dict[str, int] = field(default_factory=dict)
    total: int = 0
    completed: int = 0
    failed: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)
    output_file_id: str | None = None
    error_file_id: str | None = None
    usage: dict[str, Any] | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in ENDINGS

    @property
    def wants_answers(self) -> bool:
        return self.status == "in_progress" and now() < self.expires_at

    def reach(self, status: str) -> None:
        self.status = status
        self.reached_at[status] = now()
