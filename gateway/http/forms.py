"""Reads a multipart form that has at most one file."""

from __future__ import annotations

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from backends.contract.errors import RequestError
from gateway.http.documents import Json

FORM = "multipart/form-data"
_LIST_ENDING = re.compile(r"\[\d{0,9}\]$")
_MOST_FIELDS = 128
_FIELD_BYTES = 64 << 10
_PARSED_AT_ONCE = 8 << 10


def is_form(headers: Headers) -> bool:
    return headers.get("content-type", "").lower().startswith(FORM)


async def parse_form(headers: Headers, chunks: AsyncIterator[bytes]) -> Json:
    """Return fields as text and the file as bytes. `name[]`, `name[0]` or repeats make a list."""

    async def pieces() -> AsyncGenerator[bytes]:
        # The parser is Python, and its time depends on the bytes.
        async for chunk in chunks:
            for start in range(0, len(chunk), _PARSED_AT_ONCE):
                yield chunk[start : start + _PARSED_AT_ONCE]
                await asyncio.sleep(0)

    parser = MultiPartParser(
        headers, pieces(), max_files=1, max_fields=_MOST_FIELDS, max_part_size=_FIELD_BYTES
    )
    parser.spool_max_size = 0  # No limit: an upload is never written to disk.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"the form is malformed: {error!s:.200}") from None
    try:
        values: defaultdict[str, list[bytes | str]] = defaultdict(list)
        for name, part in form.multi_items():
            values[_LIST_ENDING.sub("", name)].append(await _value(part))
        # A list that was sent with brackets has a name that the form itself lacks.
        return {
            name: parts[0] if len(parts) == 1 and name in form else parts
            for name, parts in values.items()
        }
    finally:
        await form.close()


async def _value(part: UploadFile | str) -> bytes | str:
    return await part.read() if isinstance(part, UploadFile) else part
