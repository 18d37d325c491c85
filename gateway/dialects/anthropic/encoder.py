"""A message, whole or as events."""

from __future__ import annotations

from collections.abc import Iterator

from backends.contract.output import Delta
from gateway.dialects.parsing import ParseContext
from gateway.dialects.segments import Segment, SegmentEncoder
from gateway.dialects.tool_arguments import arguments_object
from gateway.http.documents import Json


class MessageEncoder(SegmentEncoder):
    id_prefix = "msg_"
    varying_keys = ("usage", "signature")

    def __init__(self, context: ParseContext, *, hides_reasoning: bool) -> None:
        super().__init__(context.progress)
        self._seal = context.seal
        self._hides_reasoning = hides_reasoning
        self._has_started = False

    def events(self, delta: Delta) -> Iterator[Json]:
        # Not before the first delta, which tells the prompt's length. Until then there are pings.
        if not self._has_started:
            self._has_started = True
            yield {"type": "message_start", "message": self.snapshot()}
        yield from super().events(delta)

    def last_events(self) -> Iterator[Json]:
        ending = {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        yield ending | self.progress.receipt_field()
        yield {"type": "message_stop"}

    def start_events(self, segment: Segment) -> Iterator[Json]:
        block = self._block(segment)
        yield {"type": "content_block_start", "index": segment.index, "content_block": block}

    def text_events(self, segment: Segment, text: str) -> Iterator[Json]:
        if segment.kind == "text":
            yield _block_delta(segment, type="text_delta", text=text)
        elif segment.kind == "tool_call":
            yield _block_delta(segment, type="input_json_delta", partial_json=text)
        elif not self._hides_reasoning:
            yield _block_delta(segment, type="thinking_delta", thinking=text)

    def end_events(self, segment: Segment) -> Iterator[Json]:
        if segment.kind == "reasoning":
            yield _block_delta(segment, type="signature_delta", signature=self._signature(segment))
        yield {"type": "content_block_stop", "index": segment.index}

    def snapshot(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.progress.model,
            "content": [self._block(segment) for segment in self.segments],
            **self._stop_fields(),
            "usage": self._usage(),
            **self.progress.provenance(),
        }

    def _block(self, segment: Segment) -> Json:
        if segment.kind == "text":
            return {"type": "text", "text": segment.text}
        if segment.kind == "tool_call":
            return {
                "type": "tool_use",
                "id": segment.tool_call.id,
                "name": segment.tool_call.name,
                "input": arguments_object(segment.text),
            }
        shown = "" if self._hides_reasoning else segment.text
        return {"type": "thinking", "thinking": shown, "signature": self._signature(segment)}

    def _signature(self, segment: Segment) -> str:
        """Return a thinking block's signature. Reasoning that is not shown comes back in it."""
        if not segment.fragments:
            return ""
        return self._seal.seal(segment.text if self._hides_reasoning else "")

    def _stop_fields(self) -> Json:
        delta = self.last_delta
        if delta is None:
            return {"stop_reason": None, "stop_sequence": None}
        if isinstance(delta.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_reason}
        return {"stop_reason": self._stop_reason(delta.finish_reason), "stop_sequence": None}

    def _stop_reason(self, finish_reason: str | None) -> str:
        if finish_reason == "tool_calls":
            return "tool_use"
        if finish_reason != "length":
            return "end_turn"
        totals = self.progress.totals()
        length = totals.prompt_tokens + totals.completion_tokens
        is_context_full = length == self.progress.backend_info().context_length
        return "model_context_window_exceeded" if is_context_full else "max_tokens"

    def _usage(self) -> Json:
        totals = self.progress.totals()
        return {
            "input_tokens": totals.prompt_tokens - totals.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": totals.cached_tokens,
            "output_tokens": totals.completion_tokens,
        }


def _block_delta(segment: Segment, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": segment.index, "delta": delta}
