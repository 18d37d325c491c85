"""The replies of POST /api/chat and POST /api/generate, whole or line by line."""

from __future__ import annotations

import abc
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict, replace
from datetime import UTC, datetime

from backends.contract.output import Delta, ToolCall, join_deltas
from gateway.config.schema import Limits
from gateway.dialects.ollama.bodies import OllamaBody
from gateway.dialects.ollama.loading import kept_alive, seconds_of
from gateway.dialects.openai.logprobs import chat_logprobs
from gateway.dialects.reply import Json, Reply
from gateway.dialects.segments import arguments_object, is_whole_object
from gateway.serving.call import Call
from gateway.serving.service import Service


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


class LinesReply(Reply):
    varying_keys = ("created_at", "total_duration", "prompt_eval_duration", "eval_duration")

    def __init__(self, call: Call, body: OllamaBody, limits: Limits) -> None:
        requests = body.to_requests(limits, call.ignored.add)
        super().__init__(call, requests, model=body.model, streams=body.stream)
        self._keep_seconds = seconds_of(body.keep_alive)
        # A call is sent whole, so its pieces wait here.
        self._pieces: list[ToolCall] = []
        self._remarks: Json = {}

    @abc.abstractmethod
    def said(self, delta: Delta) -> Json: ...

    def generation(self, service: Service) -> AbstractAsyncContextManager[AsyncIterator[Delta]]:
        return kept_alive(self, service, self._keep_seconds)

    def whole(self, choices: list[Delta]) -> Json:
        return self._line(choices[0])

    def events(self, delta: Delta) -> Iterator[Json]:
        self._pieces += delta.tool_calls
        going_on = replace(delta, tool_calls=[], finish_reason=None)
        if delta.finish_reason:
            going_on.tool_calls = join_deltas([Delta(tool_calls=self._pieces)]).tool_calls
            going_on.tool_calls = _whole_calls(going_on.tool_calls, delta)
        line = self._line(going_on)
        if going_on.text or going_on.reasoning or going_on.tool_calls or "logprobs" in line:
            yield line
        if delta.finish_reason:
            yield self._line(Delta(finish_reason=delta.finish_reason))

    def ping_event(self) -> Json:
        return self._line(Delta())

    def _line(self, delta: Delta) -> Json:
        if delta.context:
            self._remarks["truncation"] = asdict(delta.context)
        line = {"model": self.call.model, "created_at": timestamp(time.time())}
        shown = self.said(replace(delta, tool_calls=_whole_calls(delta.tool_calls, delta)))
        if scored := [token for token in delta.tokens if token.logprob is not None]:
            shown["logprobs"] = chat_logprobs(scored, as_ids=False)["content"]
        return line | shown | (self._ending(delta) if delta.finish_reason else {"done": False})

    def _ending(self, delta: Delta) -> Json:
        call, totals, now = self.call, self.call.totals(), time.perf_counter()
        first = call.first_token_at or now
        return {
            "done": True,
            "done_reason": "stop" if delta.finish_reason == "tool_calls" else delta.finish_reason,
            "total_duration": nanoseconds(now - call.started),
            "prompt_eval_count": totals.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first - call.started - totals.queue_seconds),
            "eval_count": totals.completion_tokens,
            "eval_duration": nanoseconds((call.last_token_at or first) - first),
            **self._remarks,
            **call.provenance(),
        }


def _whole_calls(calls: list[ToolCall], ending: Delta) -> list[ToolCall]:
    """Clients run a call without a look at `done_reason`, so one that was cut off is left out."""
    if calls and ending.finish_reason == "length" and not is_whole_object(calls[-1].arguments):
        return calls[:-1]
    return calls


class OllamaChatReply(LinesReply):
    def said(self, delta: Delta) -> Json:
        calls = [
            {
                "id": each.id,
                "function": {
                    "index": each.index,
                    "name": each.name,
                    "arguments": arguments_object(each.arguments),
                },
            }
            for each in delta.tool_calls
        ]
        beside = {"thinking": delta.reasoning, "tool_calls": calls}
        message = {"role": "assistant", "content": delta.text}
        return {"message": message | {key: value for key, value in beside.items() if value}}


class OllamaGenerateReply(LinesReply):
    def said(self, delta: Delta) -> Json:
        return {"response": delta.text} | ({"thinking": delta.reasoning} if delta.reasoning else {})
