"""Ends the waits for an upstream that has frozen, or whose machine is gone."""

from __future__ import annotations

import asyncio
import contextlib
import errno
from collections.abc import AsyncIterator

import httpx

from backends.contract.errors import BadGatewayError

# The first may have been under way when the wait began.
_MISSED_PROBES = 2
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH)


def is_silence(error: BaseException | None) -> bool:
    """Return whether nothing answered. A server that refuses connections may still be replying."""
    while error:
        if isinstance(error, httpx.TimeoutException):
            return True
        if isinstance(error, OSError) and error.errno in _NO_ROUTE:
            return True
        error = error.__cause__ or error.__context__
    return False


class SilenceWatch:
    """Ends a wait during which several health probes have got no answer.

    A frozen upstream closes no connection, so only the probes can tell it from a slow one.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        # For each wait, the probes in a row that have got no answer during it.
        self._missed: dict[asyncio.Timeout, int] = {}

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Wrap one wait for the upstream's next bytes."""
        self._loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as wait:
                self._missed[wait] = 0
                try:
                    yield
                finally:
                    del self._missed[wait]
        except TimeoutError:
            raise BadGatewayError("the upstream server has stopped answering") from None

    def note_probe(self, *, is_missed: bool) -> None:
        """Count a probe's outcome for all present waits. Any thread may do so."""
        if self._loop:
            # The loop may have been closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._count, is_missed)

    def _count(self, is_missed: bool) -> None:
        for wait, missed in self._missed.items():
            self._missed[wait] = missed + 1 if is_missed else 0
            if self._missed[wait] == _MISSED_PROBES and not wait.expired():
                wait.reschedule(0)
