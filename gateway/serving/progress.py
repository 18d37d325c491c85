"""What is known about a reply so far: its model, its usage and its timings."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from backends.contract.backend import BackendInfo, ReportsInfo
from backends.contract.output import Delta, Usage
from backends.contract.receipt import Receipt, joined


@dataclass(slots=True)
class ChoiceUsage:
    usage: Usage
    # A prompt counts once, with the first of its choices.
    counts_prompt: bool


@dataclass(eq=False)
class Progress:
    """The state of one HTTP request's reply. A `Meter` writes it, and an encoder reads it."""

    # Times are of `time.perf_counter`.
    started: float = field(default_factory=time.perf_counter)
    first_token_at: float | None = None
    last_token_at: float | None = None
    model: str | None = None
    backend: ReportsInfo | None = None
    # The latest usage of each choice.
    usages: dict[object, ChoiceUsage] = field(default_factory=dict)
    # Of the whole reply, once all its choices have ended.
    receipt: Receipt | None = None
    _endings: dict[int, Receipt | None] = field(default_factory=dict)

    def note_ending(self, delta: Delta, choices: int) -> None:
        """Take the last delta of one of the reply's `choices`, just before it is encoded."""
        self._endings[delta.index] = delta.receipt
        if len(self._endings) == choices:
            receipts = [self._endings[index] for index in sorted(self._endings)]
            # An upstream gives one for all.
            if given := list(filter(None, receipts)):
                self.receipt = joined(given)

    def backend_info(self) -> BackendInfo:
        """Ask the backend anew, because it may fall back to the CPU in mid-stream."""
        return self.backend.info() if self.backend else BackendInfo()

    def totals(self) -> Usage:
        """Return the usage of all choices together."""
        total = Usage()
        for choice in self.usages.values():
            usage = choice.usage
            total.completion_tokens += usage.completion_tokens
            total.reasoning_tokens += usage.reasoning_tokens
            total.queue_seconds = max(total.queue_seconds, usage.queue_seconds)
            if choice.counts_prompt:
                total.prompt_tokens += usage.prompt_tokens
                total.cached_tokens += usage.cached_tokens
        return total

    def provenance(self) -> dict[str, Any]:
        """Return the reply fields that say what made it. The receipt comes only at the end."""
        return self.model_fields() | self.receipt_field()

    def model_fields(self) -> dict[str, str]:
        """Return the reply fields that name the weights, the arithmetic and any fallback."""
        info = self.backend_info()
        fields = dict(info.versions)
        if info.fingerprint:
            fields["system_fingerprint"] = info.fingerprint
        if info.fallback_reason:
            fields["compute_mode"] = "cpu-fallback"
        return fields

    def receipt_field(self) -> dict[str, Any]:
        return {"receipt": self.receipt.as_json()} if self.receipt else {}

    def timings(self) -> dict[str, Any]:
        """Return the reply's `timings` field."""
        totals = self.totals()
        first_token_seconds = None
        tokens_per_second = None
        if self.first_token_at and self.last_token_at:
            first_token_seconds = round(self.first_token_at - self.started, 6)
            decode_seconds = self.last_token_at - self.first_token_at
            # Each choice's first token ends its prefill, so it is not part of the decoding rate.
            decoded = totals.completion_tokens - len(self.usages)
            if decode_seconds and decoded > 0:
                tokens_per_second = round(decoded / decode_seconds, 2)
        return {
            "queue_seconds": round(totals.queue_seconds, 6),
            "first_token_seconds": first_token_seconds,
            "tokens_per_second": tokens_per_second,
        }
