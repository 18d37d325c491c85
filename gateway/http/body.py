"""Reads a request's body within the limits."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from starlette.requests import Request

from backends.contract.errors import RequestError
from gateway.config.schema import Limits


class BodyTooLargeError(RequestError):
    status = 413


class BodyTooSlowError(RequestError):
    status = 408


class EncodedBodyError(RequestError):
    status = 415


async def read_body(request: Request, limits: Limits, hold: Callable[[int], None]) -> bytes:
    """Read the whole body. `hold` gets the size of each chunk as it arrives, and may raise."""
    coding = ",".join(request.headers.getlist("content-encoding"))
    codings = {name.strip() for name in coding.lower().split(",")}
    if codings - {"", "identity"}:
        message = f"the Content-Encoding {coding!r:.40} is not supported; send the body as it is"
        raise EncodedBodyError(message)
    too_large = f"the body exceeds the limit of {limits.body_bytes} bytes (limits.body_bytes)"
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise BodyTooLargeError(too_large)
    # One buffer: a list of tiny chunks would take many times their size.
    body = bytearray()
    try:
        async with asyncio.timeout(limits.body_seconds):
            async for chunk in request.stream():
                if len(body) + len(chunk) > limits.body_bytes:
                    raise BodyTooLargeError(too_large)
                hold(len(chunk))
                body += chunk
    except TimeoutError:
        limit = f"{limits.body_seconds:g} seconds (limits.body_seconds)"
        raise BodyTooSlowError(f"the body did not arrive within the limit of {limit}") from None
    return bytes(body)
