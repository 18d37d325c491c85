"""A message, whole or as events."""

from __future__ import annotations

from collections.abc import Iterator

from backends.contract.output import Delta
from gateway.config.schema import Limits
from gateway.dialects.anthropic.body import MessagesBody
from gateway.dialects.reply import Json
from gateway.dialects.segments import Segment, SegmentedReply, arguments_object
from gateway.serving.call import Call

# The type of a segment's deltas, and the key of their text.
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(SegmentedReply):
    id_prefix = "msg_"
    varying_keys = ("usage", "signature")

    def __init__(self, call: Call, body: MessagesBody, limits: Limits) -> None:
        request = body.to_request(limits, call.ignored.add, call.open_seal)
        super().__init__(call, request, model=body.model, streams=body.stream)
        self._hides_thoughts, self._has_started = body.thinking.display == "omitted", False

    def events(self, delta: Delta) -> Iterator[Json]:
        # Not before the first delta, which tells the prompt's length. Until then there are pings.
        if not self._has_started:
            self._has_started = True
            yield {"type": "message_start", "message": self.summary()}
        yield from super().events(delta)

    def last_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def opened(self, segment: Segment) -> Iterator[Json]:
        block = self._block(segment)
        yield {"type": "content_block_start", "index": segment.index, "content_block": block}

    def grown(self, segment: Segment, text: str) -> Iterator[Json]:
        if not (segment.kind == "thought" and self._hides_thoughts):
            yield _delta(segment, *_DELTAS[segment.kind], text)

    def closed(self, segment: Segment) -> Iterator[Json]:
        if segment.kind == "thought":
            yield _delta(segment, "signature_delta", "signature", self._block(segment)["signature"])
        yield {"type": "content_block_stop", "index": segment.index}

    def summary(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.call.model,
            "content": list(map(self._block, self.segments)),
            **self._stop(),
            "usage": self._usage(),
            **self.call.provenance(),
        }

    def _block(self, segment: Segment) -> Json:
        text, call = segment.text, segment.call
        if segment.kind == "text":
            return {"type": "text", "text": text}
        if segment.kind == "call":
            given = arguments_object(text)
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": given}
        # A thought that is not shown comes back in its signature.
        shown, hidden = ("", text) if self._hides_thoughts else (text, "")
        return {
            "type": "thinking",
            "thinking": shown,
            "signature": text and self.call.seal.close(hidden),
        }

    def _stop(self) -> Json:
        if (ending := self.ending) is None:
            return {"stop_reason": None, "stop_sequence": None}
        if isinstance(ending.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_reason}
        reasons = {"tool_calls": "tool_use", "length": self._why_cut_off()}
        reason = reasons.get(ending.finish_reason or "", "end_turn")
        return {"stop_reason": reason, "stop_sequence": None}

    def _why_cut_off(self) -> str:
        totals, backend = self.call.totals(), self.call.backend
        context = backend.info().context_length if backend else None
        is_full = totals.prompt_tokens + totals.completion_tokens == context
        return "model_context_window_exceeded" if is_full else "max_tokens"

    def _usage(self) -> Json:
        totals = self.call.totals()
        return {
            "input_tokens": totals.prompt_tokens - totals.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": totals.cached_tokens,
            "output_tokens": totals.completion_tokens,
        }


def _delta(segment: Segment, kind: str, key: str, text: str) -> Json:
    return {
        "type": "content_block_delta",
        "index": segment.index,
        "delta": {"type": kind, key: text},
    }
