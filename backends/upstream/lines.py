"""Reads an upstream's bodies and events, in bounded memory and linear time."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator

from backends.contract.errors import BadGatewayError

DONE = b"[DONE]"
LONGEST_LINE = 16 << 20
_TOO_LONG = f"the upstream server sent a line or a body of more than {LONGEST_LINE} bytes"


def extend(buffer: bytearray, chunk: bytes) -> None:
    """Add to a line or a body, within the limit on their size."""
    buffer += chunk
    if len(buffer) > LONGEST_LINE:
        raise BadGatewayError(_TOO_LONG)


async def whole_body(chunks: AsyncIterator[bytes]) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        extend(body, chunk)
    return bytes(body)


async def event_data(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """Yield the data of each server-sent event, `DONE` among them."""
    # Split as bytes: text splitting would also break lines at characters inside JSON strings.
    line = bytearray()
    async for chunk in chunks:
        *endings, rest = chunk.split(b"\n")
        for ending in endings:
            extend(line, ending)
            if line.startswith(b"data:"):
                yield bytes(line.removeprefix(b"data:").strip())
            line.clear()
        extend(line, rest)
