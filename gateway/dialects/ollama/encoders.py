"""The replies of POST /api/chat and POST /api/generate, whole or line by line."""

from __future__ import annotations

import abc
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import UTC, datetime

from backends.contract.output import Delta, ToolCall, join_tool_calls
from gateway.dialects.encoder import Encoder
from gateway.dialects.openai.logprobs import chat_logprobs
from gateway.dialects.tool_arguments import arguments_object, is_whole_object
from gateway.http.documents import Json
from gateway.serving.progress import Progress


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """Convert a duration, but never to 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


class LinesEncoder(Encoder):
    """Writes what the lines of both routes share. A whole reply is one such line."""

    varying_keys = ("created_at", "total_duration", "prompt_eval_duration", "eval_duration")

    def __init__(self, progress: Progress) -> None:
        super().__init__(progress)
        # Tool calls are sent whole and last, so their fragments wait here.
        self._tool_call_fragments: list[ToolCall] = []
        self._truncation: Json | None = None

    @abc.abstractmethod
    def output_fields(self, delta: Delta) -> Json:
        """Return the fields that carry a delta's text, reasoning and tool calls."""

    def whole(self, choices: list[Delta]) -> Json:
        choice = choices[0]
        tool_calls = _without_cut_off(choice.tool_calls, choice.finish_reason)
        return self._line(replace(choice, tool_calls=tool_calls))

    def events(self, delta: Delta) -> Iterator[Json]:
        self._tool_call_fragments += delta.tool_calls
        output = replace(delta, tool_calls=[], finish_reason=None)
        if delta.finish_reason:
            tool_calls = join_tool_calls(self._tool_call_fragments)
            output.tool_calls = _without_cut_off(tool_calls, delta.finish_reason)
        line = self._line(output)
        if output.text or output.reasoning or output.tool_calls or "logprobs" in line:
            yield line
        if delta.finish_reason:
            yield self._line(Delta(finish_reason=delta.finish_reason))

    def ping_event(self) -> Json:
        return self._line(Delta())

    def _line(self, delta: Delta) -> Json:
        if delta.context:
            self._truncation = asdict(delta.context)
        line: Json = {"model": self.progress.model, "created_at": timestamp(time.time())}
        line |= self.output_fields(delta)
        scored = [token for token in delta.tokens if token.logprob is not None]
        if scored:
            line["logprobs"] = chat_logprobs(scored, as_ids=False)["content"]
        if delta.finish_reason:
            return line | self._done_fields(delta.finish_reason)
        return line | {"done": False}

    def _done_fields(self, finish_reason: str) -> Json:
        progress = self.progress
        totals = progress.totals()
        now = time.perf_counter()
        first_token_at = progress.first_token_at or now
        last_token_at = progress.last_token_at or first_token_at
        prefill_seconds = first_token_at - progress.started - totals.queue_seconds
        fields: Json = {
            "done": True,
            "done_reason": "stop" if finish_reason == "tool_calls" else finish_reason,
            "total_duration": nanoseconds(now - progress.started),
            "prompt_eval_count": totals.prompt_tokens,
            "prompt_eval_duration": nanoseconds(prefill_seconds),
            "eval_count": totals.completion_tokens,
            "eval_duration": nanoseconds(last_token_at - first_token_at),
        }
        if self._truncation:
            fields["truncation"] = self._truncation
        return fields | progress.provenance()


class OllamaChatEncoder(LinesEncoder):
    def output_fields(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text}
        if delta.reasoning:
            message["thinking"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [_tool_call(tool_call) for tool_call in delta.tool_calls]
        return {"message": message}


class OllamaGenerateEncoder(LinesEncoder):
    def output_fields(self, delta: Delta) -> Json:
        fields = {"response": delta.text}
        if delta.reasoning:
            fields["thinking"] = delta.reasoning
        return fields


def _without_cut_off(tool_calls: list[ToolCall], finish_reason: str | None) -> list[ToolCall]:
    """Leave out a tool call that was cut off: clients run it without a look at `done_reason`."""
    if tool_calls and finish_reason == "length" and not is_whole_object(tool_calls[-1].arguments):
        return tool_calls[:-1]
    return tool_calls


def _tool_call(tool_call: ToolCall) -> Json:
    arguments = arguments_object(tool_call.arguments)
    function = {"index": tool_call.index, "name": tool_call.name, "arguments": arguments}
    return {"id": tool_call.id, "function": function}
