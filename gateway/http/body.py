"""Reads a request's body within the limits."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from starlette.requests import Request

from backends.contract.errors import RequestError
from gateway.config.schema import Limits


class BodyTooLargeError(RequestError):
    status = 413


class BodyTooSlowError(RequestError):
    status = 408


class EncodedBodyError(RequestError):
    status = 415


@dataclass(frozen=True)
class SizeLimit:
    """The key in `Limits` that bounds a body, and the error for going past that."""

    key: str = "body_bytes"
    error: type[RequestError] = BodyTooLargeError


ANY_BODY = SizeLimit()
# Like a recording's other limits, and as in vLLM, this is a 400.
AUDIO = SizeLimit("audio_bytes", RequestError)


async def read_body(request: Request, limits: Limits, hold: Callable[[int], None]) -> bytes:
    """Read the whole body. `hold` gets the size of each chunk as it arrives, and may raise."""
    # One buffer: a list of tiny chunks would take many times their size.
    body = bytearray()
    async with body_chunks(request, limits, hold) as chunks:
        async for chunk in chunks:
            body += chunk
    return bytes(body)


@asynccontextmanager
async def body_chunks(
    request: Request, limits: Limits, hold: Callable[[int], None], size_limit: SizeLimit = ANY_BODY
) -> AsyncIterator[AsyncIterator[bytes]]:
    """Give the body's chunks. The limit on its time covers the whole block."""
    coding = ",".join(request.headers.getlist("content-encoding"))
    codings = {name.strip() for name in coding.lower().split(",")}
    if codings - {"", "identity"}:
        message = f"the Content-Encoding {coding!r:.40} is not supported; send the body as it is"
        raise EncodedBodyError(message)
    most = getattr(limits, size_limit.key)
    too_large = f"the body exceeds the limit of {most} bytes (limits.{size_limit.key})"
    if int(request.headers.get("content-length", 0)) > most:
        raise size_limit.error(too_large)

    async def counted() -> AsyncGenerator[bytes]:
        size = 0
        async for chunk in request.stream():
            size += len(chunk)
            if size > most:
                raise size_limit.error(too_large)
            hold(len(chunk))
            yield chunk

    try:
        async with asyncio.timeout(limits.body_seconds), aclosing(counted()) as chunks:
            yield chunks
    except TimeoutError:
        limit = f"{limits.body_seconds:g} seconds (limits.body_seconds)"
        raise BodyTooSlowError(f"the body did not arrive within the limit of {limit}") from None
