"""Follows one request's deltas, for its usage, its key's limits and the metrics."""

from __future__ import annotations

import time

from backends.contract.backend import ReportsWork
from backends.contract.output import Delta, Usage
from backends.contract.request import GenerationRequest
from gateway.serving.call import Call
from gateway.serving.metrics import Metrics, labels_of
from gateway.serving.slot import Slot


class Meter:
    def __init__(
        self, metrics: Metrics, call: Call, slot: Slot, request: GenerationRequest
    ) -> None:
        self._metrics, self._call, self._n = metrics, call, request.n
        self.follow(slot)
        self._admitted_at = call.started
        # When each choice's first and latest tokens came.
        self._first: dict[int, float] = {}
        self._previous: dict[int, float] = {}
        self._charged: dict[int, int] = {}
        self._identity = object()
        self._unfinished, self._pieces = request.choices, 0

    def follow(self, slot: Slot) -> None:
        """What comes from now on counts for this backend."""
        self._slot, self._labels = slot, labels_of(slot)
        self._inter_token = self._metrics.inter_token.labels(*self._labels)

    def note_admission(self) -> None:
        if not self._first:
            self._admitted_at = time.perf_counter()

    def note(self, delta: Delta) -> None:
        call, now = self._call, time.perf_counter()
        if delta.usage:
            self._note_usage(delta.index, delta.usage)
        if delta.tokens or delta.text or delta.reasoning or delta.tool_calls:
            if delta.index in self._previous:
                self._inter_token.observe(now - self._previous[delta.index])
            else:
                self._first[delta.index] = now
                self._metrics.first_token.labels(*self._labels).observe(now - call.started)
            self._pieces += 1
            call.first_token_at = call.first_token_at or now
            call.last_token_at = self._previous[delta.index] = now
        if delta.finish_reason:
            self._unfinished -= 1
            self._note_finish(delta.finish_reason, delta.usage or Usage(), now - call.started)
            self._note_phases(self._first.get(delta.index, now), now, delta.usage or Usage())

    def _note_usage(self, index: int, usage: Usage) -> None:
        counts_prompt = index % self._n == 0
        self._call.usages[self._identity, index] = usage, counts_prompt
        total = usage.completion_tokens + usage.prompt_tokens * counts_prompt
        self._call.charge(total - self._charged.get(index, 0))
        self._charged[index] = total

    def settle(self, deltas: object) -> None:
        """Charge for the work that no usage has shown: the client may have left in the middle of
        the prompt or with deltas unread, and an upstream tells only at the end, if at all."""
        if isinstance(deltas, ReportsWork):
            worked = deltas.tokens_worked()
        elif self._charged and not self._unfinished:
            return
        else:
            worked = self._call.estimated_tokens + self._pieces
            # It covers all prompts of the call, which may have several meters.
            self._call.estimated_tokens = 0
        self._call.charge(max(0, worked - sum(self._charged.values())))

    def _note_phases(self, first: float, last: float, usage: Usage) -> None:
        metrics, labels = self._metrics, self._labels
        prefill = max(0, first - self._admitted_at - usage.queue_seconds)
        metrics.prefill_time.labels(*labels).observe(prefill)
        metrics.decode_time.labels(*labels).observe(last - first)
        if (decoded := usage.completion_tokens - 1) > 0:
            metrics.time_per_token.labels(*labels).observe((last - first) / decoded)

    def _note_finish(self, reason: str, usage: Usage, seconds: float) -> None:
        metrics, labels = self._metrics, self._labels
        metrics.end_to_end.labels(*labels).observe(seconds)
        metrics.queue_time.labels(*labels).observe(usage.queue_seconds)
        metrics.prompt_size.labels(*labels).observe(usage.prompt_tokens)
        metrics.reply_size.labels(*labels).observe(usage.completion_tokens)
        metrics.finished.labels(*labels, reason).inc()
        self._slot.observed.prompt_tokens += usage.prompt_tokens
        self._slot.observed.generation_tokens += usage.completion_tokens
