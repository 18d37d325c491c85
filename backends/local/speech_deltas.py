"""Gives a transcription's deltas on the event loop, while threads do its work."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from backends.contract.output import Delta
from backends.isolation.shares import TenantPool

if TYPE_CHECKING:
    from backends.speech.recording import Recording


class SpeechDeltas(AsyncIterator[Delta]):
    """Each batch of windows waits for a thread anew, so a long recording holds up no short one."""

    def __init__(
        self,
        recording: Recording,
        stamped: Callable[[Delta], Delta],
        threads: TenantPool,
        tenant: str,
    ) -> None:
        self._recording = recording
        self._stamped = stamped
        self._threads = threads
        self._tenant = tenant
        self._ready = deque([recording.first_delta()])

    async def __anext__(self) -> Delta:
        if not self._ready and not self._recording.is_finished:
            self._ready += await self._threads.run(
                self._tenant, self._recording.advance, abandon=True
            )
        if not self._ready:
            raise StopAsyncIteration
        return self._stamped(self._ready.popleft())

    def tokens_worked(self) -> int:
        return self._recording.tokens_worked()
