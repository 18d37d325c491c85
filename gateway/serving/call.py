"""One HTTP request's identity, totals and timings."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Scope

from backends.contract.backend import Backend
from backends.contract.errors import RequestError
from backends.contract.output import Usage
from backends.contract.sender import IgnoredFields
from gateway.serving.keys import Account
from gateway.serving.memory import CallAllowance
from gateway.serving.seals import Seal

LARGE_BODY_BYTES = 16 << 10


@dataclass(eq=False)
class Call:
    request_id: str
    seal: Seal
    started: float = field(default_factory=time.perf_counter)
    model: str | None = None
    account: Account | None = None
    # Whether it passed the checks of access, which `/health` does not insist on.
    has_access: bool = False
    # Whose shares it counts against: its key's id, or "" where there are not several keys.
    tenant: str = ""
    # Made when it first holds something.
    allowance: CallAllowance | None = None
    body_bytes: int = 0
    # A guess at its prompts' tokens, for backends that do not say.
    estimated_tokens: int = 0
    # How many seconds its stream may be held back, so that another backend can still step in.
    longest_silence: float | None = None
    backend: Backend | None = None
    backend_name: str | None = None
    # The ids under which it can be cancelled.
    handles: tuple[str | None, ...] = ()
    # Why the request ended badly, for the log. Never holds a client's text.
    failure: str | None = None
    # The latest usage of each choice, and whether it is the first choice of its prompt.
    usages: dict[object, tuple[Usage, bool]] = field(default_factory=dict)
    first_token_at: float | None = None
    last_token_at: float | None = None
    ignored: IgnoredFields = field(default_factory=IgnoredFields)
    field_names: Mapping[str, str] = field(default_factory=dict)
    interruption: RequestError | None = None
    _waiting: asyncio.Timeout | None = None

    @staticmethod
    def of(scope: Scope) -> Call:
        call: Call = scope["state"]["call"]
        return call

    @property
    def owner(self) -> str:
        return self.account.id if self.account else ""

    @property
    def is_large(self) -> bool:
        return self.body_bytes >= LARGE_BODY_BYTES

    def open_seal(self, sealed: str) -> str:
        """A thought that another server sealed is left out, and reported."""
        thought = self.seal.open(sealed) if sealed else ""
        if thought is None:
            self.ignored.add("sealed_thought")
        return thought or ""

    def admitted(self) -> AbstractContextManager[None]:
        """Holds one of its key's places, or raises if the key is past a limit."""
        return self.account.admit() if self.account else nullcontext()

    def charge(self, tokens: int) -> None:
        if self.account:
            self.account.charge(tokens)

    def interrupt(self, error: RequestError) -> None:
        """Make the call's present or next wait for its backend raise `error`."""
        if self.interruption is None:
            self.interruption = error
            if self._waiting:
                self._waiting.reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        if self.interruption:
            raise self.interruption
        try:
            async with asyncio.timeout(None) as self._waiting:
                yield
        except TimeoutError as timeout:
            raise self.interruption or timeout from None
        finally:
            self._waiting = None

    def totals(self) -> Usage:
        total = Usage()
        for usage, counts_prompt in self.usages.values():
            total.completion_tokens += usage.completion_tokens
            total.reasoning_tokens += usage.reasoning_tokens
            total.prompt_tokens += usage.prompt_tokens * counts_prompt
            total.cached_tokens += usage.cached_tokens * counts_prompt
            total.queue_seconds = max(total.queue_seconds, usage.queue_seconds)
        return total

    def provenance(self) -> dict[str, str]:
        """Asked anew for each chunk, because a fallback can happen in mid-stream."""
        info = self.backend.info() if self.backend else None
        fields = {"system_fingerprint": info.fingerprint} if info and info.fingerprint else {}
        return fields | ({"compute_mode": "cpu-fallback"} if info and info.fallback_reason else {})

    def timings(self) -> dict[str, Any]:
        totals, first, last = self.totals(), self.first_token_at, self.last_token_at
        # Each choice's first token ends its prefill, so it is not part of the decoding rate.
        decoded = totals.completion_tokens - len(self.usages)
        span = last - first if first and last else 0
        return {
            "queue_seconds": round(totals.queue_seconds, 6),
            "first_token_seconds": round(first - self.started, 6) if first else None,
            "tokens_per_second": round(decoded / span, 2) if span and decoded > 0 else None,
        }
