"""The bodies of /v1/files and /v1/batches."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from backends.contract.errors import RequestError
from gateway.http.fields import Integer, WireModel

_MetadataKey = Annotated[str, StringConstraints(max_length=64)]
_MetadataValue = Annotated[str, StringConstraints(max_length=512)]


class ExpiresAfter(WireModel):
    anchor: Literal["created_at"] = Field(description="The time counts from the file's creation.")
    # Not strict, since a form has it as text.
    seconds: Integer = Field(
        ge=3600, le=30 * 86400, strict=False, description="From an hour to 30 days."
    )


class FileBody(WireModel):
    file: str = Field(
        max_length=255,
        description="Requests, as JSONL.",
        json_schema_extra={"format": "binary"},
    )
    purpose: str = Field(description="Only `batch`.")
    expires_after: ExpiresAfter | None = Field(
        None, description="When the file goes. In the form, `expires_after[seconds]` and so on."
    )


class BatchBody(WireModel):
    input_file_id: str = Field(description="The id of a file from `/v1/files`.")
    endpoint: str = Field(description="The `url` of every row, such as `/v1/chat/completions`.")
    completion_window: Literal["24h"] = Field(description="After it, the rows that are left fail.")
    metadata: dict[_MetadataKey, _MetadataValue] | None = Field(
        None, max_length=16, description="Up to 16 texts of your own, which the batch keeps."
    )
    output_expires_after: ExpiresAfter | None = Field(
        None, description="When the output file and the error file go."
    )


def seconds_to_keep(asked: ExpiresAfter | None, most: int, param: str) -> int:
    """Return how long a file is kept. No client can ask for more than the operator allows."""
    if asked is None:
        return most
    if asked.seconds > most:
        message = f"this server keeps a file for at most {most} seconds (response_keep_days)"
        raise RequestError(message, param=param)
    return asked.seconds
