"""Ends a batch: sorts its replies into the output file and the error file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from backends.contract.errors import StartupError
from gateway.batches.output import failure_of
from gateway.batches.records import Batch, StoredFile, new_id, now
from gateway.batches.rows import Row
from gateway.batches.store import BatchStore
from gateway.batches.validation import rows_of
from gateway.batches.workspace import Workspace, sync
from gateway.config.schema import Limits

# A batch's replies so far. It is what `run-batch` writes, and likewise the record of progress.
REPLIES = "replies.jsonl"


class _ResultFile:
    def __init__(self, workspace: Workspace, kind: str) -> None:
        self._kind = kind
        self.id = new_id("file-")
        self.rows = 0
        self.path = workspace.private_file(f"{kind}.jsonl")
        self.file = self.path.open("wb")

    def write(self, result: dict[str, Any]) -> None:
        self.file.write(orjson.dumps(result) + b"\n")
        self.rows += 1

    def record(self, batch: Batch) -> StoredFile:
        created_at = now()
        return StoredFile(
            id=self.id,
            client_id=batch.client_id,
            filename=f"{batch.id}_{self._kind}.jsonl",
            purpose="batch_output",
            size=self.path.stat().st_size,
            created_at=created_at,
            expires_at=created_at + batch.output_seconds,
        )


def finish(store: BatchStore, batch: Batch, workspace: Workspace, limits: Limits) -> None:
    """End a batch, with each row in one of its two files. After a crash this can be done again."""
    replies_path = workspace.private_file(REPLIES)
    # After a power cut, a batch that is finalizing must still have all its replies.
    with replies_path.open("ab") as replies:
        sync(replies)
    with store.changing(batch.client_id, batch.id) as batch:
        ending = _ending(batch)
        if ending == "completed":
            batch.reach("finalizing")

    output = _ResultFile(workspace, "output")
    errors = _ResultFile(workspace, "error")
    tokens: Counter[str] = Counter()
    rows = rows_of(batch, store.path_of(batch.input_file_id), limits)
    with output.file, errors.file, closing(rows):
        for result in _replies_in(replies_path):
            if result["error"]:
                errors.write(result)
            else:
                output.write(result)
                tokens.update(_tokens_of(result["response"]["body"]))
        answered = output.rows + errors.rows
        if answered < batch.total:
            _report_unanswered(islice(rows, answered, None), ending, errors)
        sync(output.file)
        sync(errors.file)

    with store.changing(batch.client_id, batch.id) as batch:
        files = {each.record(batch): each.path for each in (output, errors) if each.rows}
        store.add_results(workspace, files)
        batch.output_file_id = output.id if output.rows else None
        batch.error_file_id = errors.id if errors.rows else None
        batch.completed = output.rows
        batch.failed = errors.rows
        batch.usage = _usage(tokens)
        batch.reach(ending)
    store.abandon(workspace)
    # Its input may have been deleted while it ran.
    store.expire()


def _ending(batch: Batch) -> str:
    if batch.status == "cancelling":
        return "cancelled"
    if batch.errors:
        return "failed"
    if batch.completed + batch.failed < batch.total:
        return "expired"
    return "completed"


def _replies_in(path: Path) -> Iterator[dict[str, Any]]:
    # A server may have died in the middle of the last line.
    with path.open("rb") as replies, suppress(orjson.JSONDecodeError):
        for line in replies:
            yield orjson.loads(line)


def _report_unanswered(rows: Iterator[Row], ending: str, errors: _ResultFile) -> None:
    message = f"the batch ended as {ending} before this row was answered"
    # If its input has been lost, the batch must still end.
    with suppress(StartupError):
        for row in rows:
            errors.write(failure_of(row, message, f"batch_{ending}"))


def _tokens_of(body: dict[str, Any]) -> dict[str, int]:
    """Return a reply's usage, which each API spells in its own way."""
    usage = body.get("usage") or {}
    output = usage.get("output_tokens") or usage.get("completion_tokens") or 0
    of_input = usage.get("input_tokens_details") or usage.get("prompt_tokens_details") or {}
    of_output = usage.get("output_tokens_details") or usage.get("completion_tokens_details") or {}
    return {
        "total": usage.get("total_tokens") or usage.get("input_tokens", 0) + output,
        "output": output,
        "cached": of_input.get("cached_tokens") or 0,
        "reasoning": of_output.get("reasoning_tokens") or 0,
    }


def _usage(tokens: Counter[str]) -> dict[str, Any]:
    return {
        "input_tokens": tokens["total"] - tokens["output"],
        "input_tokens_details": {"cached_tokens": tokens["cached"]},
        "output_tokens": tokens["output"],
        "output_tokens_details": {"reasoning_tokens": tokens["reasoning"]},
        "total_tokens": tokens["total"],
    }
