"""A response, whole or as events."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import orjson

from backends.contract.errors import RequestError
from backends.contract.output import Delta, TokenInfo
from backends.contract.request import FREE_INPUT
from gateway.config.schema import Limits
from gateway.dialects.openai.logprobs import chat_logprobs
from gateway.dialects.reply import Json
from gateway.dialects.responses.body import LOGPROBS, SEALED_THOUGHTS, ResponsesBody
from gateway.dialects.responses.echo import applied_sampling, echoed_fields
from gateway.dialects.responses.history import RESPONSE_PREFIX, item_id
from gateway.dialects.responses.tools import CustomTool, SearchTool
from gateway.dialects.segments import Segment, SegmentedReply, arguments_object, arguments_so_far
from gateway.serving.call import Call
from gateway.serving.response_rows import ParentGoneError, Turn
from gateway.serving.service import Service

# For each type of item: what its ids start with, what its events are called, and its text's key.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),
}
# What these are called with is still inside the model's JSON, so it comes in one piece.
_SENT_WHOLE = ("custom_tool_call", "tool_search_call")


class ResponseReply(SegmentedReply):
    id_prefix = RESPONSE_PREFIX
    varying_keys = ("usage", "completed_at", "store", "encrypted_content")

    def __init__(self, call: Call, body: ResponsesBody, limits: Limits) -> None:
        toolbox = body.toolbox(limits, call.ignored.add)
        request = body.to_request(toolbox, limits, call.open_seal)
        super().__init__(call, request, model=body.model, streams=body.stream)
        for name in sorted(set(body.include) - {SEALED_THOUGHTS, LOGPROBS}):
            call.ignored.add(f"include.{name}")
        self._body = body
        # How many of the input items are stored with the previous response.
        self.inherited = 0
        self._callees = toolbox.by_name
        self._fields = echoed_fields(body)
        self._completed_at: int | None = None
        self._numbered = 0
        self._output: list[Json] = []
        # Scored tokens that no event has shown yet, and those of the open message.
        self._unshown: list[TokenInfo] = []
        self._scores: list[Json] = []

    def first_events(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self.summary())

    def ping_event(self) -> Json:
        """Some clients replace their copy of the response by it, so it has the open item too."""
        response = self.summary()
        if len(self._output) < len(self.segments):
            segment = self.segments[-1]
            if self._type(segment) in _SENT_WHOLE:
                segment = replace(segment, pieces=[])
            response["output"] = [*self._output, self._item(segment, "in_progress")]
        if self.transcripts is not None:
            # It is no part of a resumable stream, and so repeats the number of the last event.
            self._numbered -= 1
        return self._event("in_progress", response=response | {"status": "in_progress"})

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.finish_reason not in (None, "length"):
            self._completed_at = int(time.time())
        self._unshown += (token for token in delta.tokens if token.logprob is not None)
        if delta.context:
            self._fields["context"] = asdict(delta.context)
        if not self._body.shows_reasoning:
            delta.reasoning = ""
        return super().events(delta)

    def weight(self, delta: Delta, scores: int) -> int:
        may_close = delta.finish_reason or delta.reasoning or delta.tool_calls
        shown = len(self._unshown) * bool(delta.text) + len(self._scores) * bool(may_close)
        return super().weight(delta, scores) + shown * (1 + self._body.top_logprobs)

    def last_events(self) -> Iterator[Json]:
        yield self._event((response := self.summary())["status"], response=response)

    def failure_event(self, error: RequestError) -> Json:
        code = "server_error" if error.status >= 500 else error.code or "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self.summary() | failure)

    def refuses_in_stream(self, error: RequestError, headers: Mapping[str, str]) -> bool:
        """Codex shortens its history only after a `response.failed`. It never reads a 400."""
        is_codex = headers.get("originator", "").lower().startswith("codex")
        return self.streams and is_codex and error.code == "context_length_exceeded"

    def say_not_stored(self) -> None:
        if self._fields["store"]:
            self._fields["store"] = False
            self.call.ignored.add("store")

    async def conclude(self, service: Service) -> Json:
        if not self._fields["store"]:
            return {}
        try:
            is_stored = await self._store(service, self._body.previous_response_id, self.inherited)
        except ParentGoneError:
            is_stored = await self._store(service, parent=None, inherited=0)
        if not is_stored:
            self.say_not_stored()
        return {"store": is_stored}

    async def _store(self, service: Service, parent: str | None, inherited: int) -> bool:
        def turn() -> Turn:
            items = [each.model_dump(exclude_none=True) for each in self._body.items[inherited:]]
            return Turn(orjson.dumps(items), orjson.dumps(self.summary()))

        is_heavy = self.call.is_large or self.requests[0].logprobs is not None
        written = await service.write(self.call, turn, is_heavy=is_heavy)
        return await service.responses.keep(self.call, self.id, parent, written)

    def opened(self, segment: Segment) -> Iterator[Json]:
        item = self._item(segment, "in_progress")
        parts = item.get("content", ())
        empty: Json = item | ({"content": []} if parts else {})
        yield self._event("output_item.added", output_index=segment.index, item=empty)
        for part in parts:
            yield self._event("content_part.added", **self._place(segment), part=part)

    def grown(self, segment: Segment, text: str) -> Iterator[Json]:
        if (kind := self._type(segment)) not in _SENT_WHOLE:
            scores = {"logprobs": self._take_scores()} if kind == "message" else {}
            yield self._text_event(segment, "delta", delta=text, **scores)

    def closed(self, segment: Segment) -> Iterator[Json]:
        kind = self._type(segment)
        item, key = self._item(segment, self._status or "completed"), _ITEMS[kind][2]
        [holder] = item.get("content", [item])
        done = {key: holder[key]} | ({"name": item["name"]} if kind == "function_call" else {})
        if kind == "message":
            self._take_scores()
            done["logprobs"] = holder["logprobs"] = self._scores
            self._scores = []
        if kind == "custom_tool_call":
            yield self._text_event(segment, "delta", delta=item[key])
        self._output.append(item)
        if kind != "tool_search_call":
            yield self._text_event(segment, "done", **done)
        if holder is not item:
            yield self._event("content_part.done", **self._place(segment), part=holder)
        yield self._event("output_item.done", output_index=segment.index, item=item)

    def summary(self) -> Json:
        is_cut = self._status == "incomplete"
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": self._completed_at,
            "model": self.call.model,
            "status": self._status or "in_progress",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "usage": self._usage() if self.ending else None,
            **self._fields,
            **applied_sampling(self.requests[0].sampling, self.call.backend),
            **self.call.provenance(),
        }

    @property
    def _status(self) -> str | None:
        if self.ending is None:
            return None
        return "incomplete" if self.ending.finish_reason == "length" else "completed"

    def _type(self, segment: Segment) -> str:
        if segment.kind != "call":
            return "reasoning" if segment.kind == "thought" else "message"
        callee = self._callees.get(segment.call.name or "")
        if callee and isinstance(callee.tool, SearchTool):
            return "tool_search_call"
        is_custom = callee and isinstance(callee.tool, CustomTool)
        return "custom_tool_call" if is_custom else "function_call"

    def _id(self, segment: Segment) -> str:
        return item_id(_ITEMS[self._type(segment)][0], self.id, segment.index)

    def _item(self, segment: Segment, status: str) -> Json:
        kind, text = self._type(segment), segment.text
        item: Json = {"id": self._id(segment), "type": kind, "status": status}
        if kind == "message":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [part]}
        if kind == "reasoning":
            if text and SEALED_THOUGHTS in self._body.include:
                item["encrypted_content"] = self.call.seal.close(text)
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        if kind == "tool_search_call":
            call = {"call_id": segment.call.id, "arguments": arguments_object(text)}
            return item | call | {"execution": "client"}
        callee = self._callees.get(segment.call.name or "")
        item |= {
            "call_id": segment.call.id,
            "name": callee.tool.name if callee else segment.call.name,
        }
        if callee and callee.namespace:
            item["namespace"] = callee.namespace.name
        if kind == "function_call":
            return item | {"arguments": text}
        return item | {"input": str(arguments_so_far(text).get(FREE_INPUT, ""))}

    def _take_scores(self) -> list[Json]:
        tokens, self._unshown = self._unshown, []
        scores: list[Json] = chat_logprobs(tokens, as_ids=False)["content"]
        self._scores += scores
        return scores

    def _place(self, segment: Segment) -> Json:
        place = {"item_id": self._id(segment), "output_index": segment.index}
        return place if segment.kind == "call" else place | {"content_index": 0}

    def _text_event(self, segment: Segment, stage: str, **fields: Any) -> Json:
        name = _ITEMS[self._type(segment)][1]
        return self._event(f"{name}.{stage}", **self._place(segment), **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        number = self._numbered
        self._numbered += 1
        return {"type": f"response.{kind}", "sequence_number": number, **fields}

    def _usage(self) -> Json:
        totals = self.call.totals()
        return {
            "input_tokens": totals.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": totals.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": totals.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
            "total_tokens": totals.prompt_tokens + totals.completion_tokens,
        }
