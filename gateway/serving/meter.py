"""Measures one request's deltas, for its usage, its client's limits and the metrics."""

from __future__ import annotations

import time

from backends.contract.backend import ReportsWork
from backends.contract.output import Delta, Usage
from backends.contract.request import GenerationRequest
from gateway.serving.metrics import Metrics, labels_of
from gateway.serving.model_entry import ModelEntry
from gateway.serving.progress import ChoiceUsage
from gateway.serving.request_state import RequestState


class Meter:
    def __init__(
        self, metrics: Metrics, state: RequestState, entry: ModelEntry, request: GenerationRequest
    ) -> None:
        self._metrics = metrics
        self._state = state
        self._progress = state.progress
        self._choices_per_prompt = request.n
        self._unfinished = request.choices
        self._deltas_with_output = 0
        self._handed_over_at = state.progress.started
        # By choice: when its first and latest tokens came, and the tokens that it was charged.
        self._first_token_at: dict[int, float] = {}
        self._last_token_at: dict[int, float] = {}
        self._charged: dict[int, int] = {}
        # Keeps our choices apart from those of other requests in the same body.
        self._key = object()
        self.follow(entry)

    def follow(self, entry: ModelEntry) -> None:
        """Count all that comes from now on for this backend."""
        self._entry = entry
        self._labels = labels_of(entry)
        self._inter_token = self._metrics.inter_token.labels(*self._labels)

    def note_handover(self) -> None:
        """Note that a loaded backend is given the request. Its queue and its prefill follow."""
        if not self._first_token_at:
            self._handed_over_at = time.perf_counter()

    def note(self, delta: Delta) -> None:
        now = time.perf_counter()
        if delta.usage:
            self._note_usage(delta.index, delta.usage)
        if delta.tokens or delta.text or delta.reasoning or delta.tool_calls:
            self._note_output(delta.index, now)
        if delta.finish_reason:
            self._note_finish(delta, now)

    def settle(self, deltas: object) -> None:
        """Charge for the work that no usage has shown.

        The client may have left in the middle of the prompt or with deltas unread, and an upstream
        tells its usage only at the end, if at all.
        """
        if isinstance(deltas, ReportsWork):
            worked = deltas.tokens_worked()
        elif self._charged and not self._unfinished:
            return
        else:
            worked = self._state.estimated_tokens + self._deltas_with_output
            # The estimate covers the whole body, which may have several meters.
            self._state.estimated_tokens = 0
        self._state.charge(max(0, worked - sum(self._charged.values())))

    def _note_usage(self, choice: int, usage: Usage) -> None:
        counts_prompt = choice % self._choices_per_prompt == 0
        self._progress.usages[self._key, choice] = ChoiceUsage(usage, counts_prompt)
        total = usage.completion_tokens
        if counts_prompt:
            total += usage.prompt_tokens
        self._state.charge(total - self._charged.get(choice, 0))
        self._charged[choice] = total

    def _note_output(self, choice: int, now: float) -> None:
        progress = self._progress
        if choice in self._last_token_at:
            self._inter_token.observe(now - self._last_token_at[choice])
        else:
            self._first_token_at[choice] = now
            self._metrics.first_token.labels(*self._labels).observe(now - progress.started)
        self._last_token_at[choice] = now
        self._deltas_with_output += 1
        progress.first_token_at = progress.first_token_at or now
        progress.last_token_at = now

    def _note_finish(self, delta: Delta, now: float) -> None:
        self._unfinished -= 1
        usage = delta.usage or Usage()
        self._entry.observed.prompt_tokens += usage.prompt_tokens
        self._entry.observed.generation_tokens += usage.completion_tokens

        first_token_at = self._first_token_at.get(delta.index, now)
        prefill_seconds = max(0, first_token_at - self._handed_over_at - usage.queue_seconds)
        decode_seconds = now - first_token_at
        decoded = usage.completion_tokens - 1
        metrics = self._metrics
        labels = self._labels
        metrics.finished.labels(*labels, delta.finish_reason).inc()
        metrics.end_to_end.labels(*labels).observe(now - self._progress.started)
        metrics.queue_time.labels(*labels).observe(usage.queue_seconds)
        metrics.prefill_time.labels(*labels).observe(prefill_seconds)
        metrics.decode_time.labels(*labels).observe(decode_seconds)
        metrics.prompt_size.labels(*labels).observe(usage.prompt_tokens)
        metrics.reply_size.labels(*labels).observe(usage.completion_tokens)
        if decoded > 0:
            metrics.time_per_token.labels(*labels).observe(decode_seconds / decoded)
