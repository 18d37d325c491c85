"""What all routes share: the models, the metrics, and the way from a request to its deltas."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator

from starlette.requests import Request

from backends.output import Delta, Usage
from backends.request import GenerationRequest
from gateway.body import read_json
from gateway.call import Call
from gateway.catalog import Catalog, Slot
from gateway.config.schema import Config
from gateway.metrics import Metrics, labels_of
from gateway.wire.fields import M, UnknownFields, parse


class Service:
    def __init__(self, config: Config) -> None:
        self.config, self.limits = config, config.limits
        self.catalog = Catalog(config.backends)
        self.metrics = Metrics(self.catalog.slots)
        self.unknown_fields = UnknownFields()
        self.started_at = int(time.time())

    @staticmethod
    def of(request: Request) -> Service:
        service: Service = request.app.state.service
        return service

    async def read(self, request: Request, body_type: type[M]) -> M:
        return parse(body_type, await read_json(request, self.limits), self.unknown_fields)

    @contextlib.asynccontextmanager
    async def generate(
        self, call: Call, model: str | None, request: GenerationRequest
    ) -> AsyncIterator[AsyncIterator[Delta]]:
        call.model = self.catalog.resolve(model)
        slot = self.catalog.models[call.model][0]
        await slot.require_ready()
        call.backend = slot.backend
        observed = self.metrics.observed[slot]
        async with (
            slot.backend.generate(request) as deltas,
            contextlib.aclosing(self._measured(call, slot, request, deltas)) as measured,
        ):
            observed.running += request.choices
            try:
                yield measured
            finally:
                observed.running -= request.choices

    async def _measured(
        self, call: Call, slot: Slot, request: GenerationRequest, deltas: AsyncIterator[Delta]
    ) -> AsyncGenerator[Delta]:
        labels = labels_of(slot)
        inter_token = self.metrics.inter_token.labels(*labels)
        previous: dict[int, float] = {}
        async for delta in deltas:
            now = time.perf_counter()
            if delta.usage:
                call.usages[id(request), delta.index] = delta.usage, not delta.index % request.n
            if delta.tokens or delta.text or delta.reasoning or delta.tool_calls:
                if delta.index in previous:
                    inter_token.observe(now - previous[delta.index])
                else:
                    self.metrics.first_token.labels(*labels).observe(now - call.started)
                call.first_token_at = call.first_token_at or now
                call.last_token_at = previous[delta.index] = now
            if delta.finish_reason:
                self._record_finish(slot, delta, now - call.started)
            yield delta

    def _record_finish(self, slot: Slot, delta: Delta, seconds: float) -> None:
        metrics, labels, usage = self.metrics, labels_of(slot), delta.usage or Usage()
        metrics.end_to_end.labels(*labels).observe(seconds)
        metrics.queue_time.labels(*labels).observe(usage.queue_seconds)
        metrics.prompt_size.labels(*labels).observe(usage.prompt_tokens)
        metrics.reply_size.labels(*labels).observe(usage.completion_tokens)
        metrics.finished.labels(*labels, delta.finish_reason).inc()
        metrics.observed[slot].prompt_tokens += usage.prompt_tokens
        metrics.observed[slot].generation_tokens += usage.completion_tokens
