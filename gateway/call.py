"""One HTTP request's identity, totals and timings."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Scope

from backends.base import Backend
from backends.output import Usage


@dataclass(eq=False)
class Call:
    request_id: str
    started: float = field(default_factory=time.perf_counter)
    model: str | None = None
    backend: Backend | None = None
    # Why the request ended badly, for the log. Never holds a client's text.
    failure: str | None = None
    # The latest usage of each choice, and whether it is the first choice of its prompt.
    usages: dict[object, tuple[Usage, bool]] = field(default_factory=dict)
    first_token_at: float | None = None
    last_token_at: float | None = None

    @staticmethod
    def of(scope: Scope) -> Call:
        call: Call = scope["state"]["call"]
        return call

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
