"""A response, whole or as events."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from backends.contract.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from backends.contract.output import Delta, TokenInfo
from backends.contract.request import FREE_INPUT
from backends.contract.sampling import SamplingParams
from gateway.dialects.openai.logprobs import chat_logprobs
from gateway.dialects.parsing import ParseContext
from gateway.dialects.responses.body import SEALED_REASONING, ResponsesBody
from gateway.dialects.responses.echo import applied_sampling, echoed_fields
from gateway.dialects.responses.ids import RESPONSE_PREFIX, item_id
from gateway.dialects.responses.message_tokens import MessageTokens
from gateway.dialects.responses.tools import CustomTool, SearchTool, Toolbox
from gateway.dialects.segments import Segment, SegmentEncoder
from gateway.dialects.tool_arguments import arguments_object, arguments_so_far
from gateway.http.documents import Json

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# Their input is still inside the model's JSON while it is written, so it is sent only at the end.
_SENT_WHOLE = ("custom_tool_call", "tool_search_call")


class ResponseEncoder(SegmentEncoder):
    """Turns each segment into an output item."""

    id_prefix = RESPONSE_PREFIX
    varying_keys = ("usage", "completed_at", "store", "encrypted_content")

    def __init__(
        self, body: ResponsesBody, sampling: SamplingParams, toolbox: Toolbox, context: ParseContext
    ) -> None:
        super().__init__(context.progress)
        self.body = body
        self._sampling = sampling
        self._functions = toolbox.by_name
        self._context = context
        self._echoed = echoed_fields(body)
        self._completed_at: int | None = None
        self._next_sequence_number = 0
        self._finished_items: list[Json] = []
        self._message_tokens = MessageTokens()
        # Scored tokens that no event has shown yet, and the logprobs of the open message.
        self._unshown_tokens: list[TokenInfo] = []
        self._message_logprobs: list[Json] = []
        if not context.stores_responses:
            self.mark_not_stored()

    @property
    def is_stored(self) -> bool:
        """Whether the response says that it is stored."""
        return bool(self._echoed["store"])

    def mark_not_stored(self) -> None:
        if self.is_stored:
            self._echoed["store"] = False
            self._context.ignored.add("store")

    def snapshot(self) -> Json:
        is_cut = self._status == "incomplete"
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": self._completed_at,
            "model": self.progress.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._finished_items,
            "usage": self._usage() if self.last_delta else None,
            **self._echoed,
            **applied_sampling(self._sampling, self.progress.backend_info()),
            **self.progress.provenance(),
        }

    def filtered(self, delta: Delta) -> Delta:
        if not self.body.wants_logprobs:
            return delta
        # Only a message has logprobs.
        return replace(delta, tokens=self._message_tokens.take(delta))

    def first_events(self) -> Iterator[Json]:
        yield self._event("created", response=self.snapshot())
        yield self._event("in_progress", response=self.snapshot())

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.finish_reason not in (None, "length"):
            self._completed_at = int(time.time())
        self._unshown_tokens += [token for token in delta.tokens if token.logprob is not None]
        if delta.context:
            self._echoed["context"] = asdict(delta.context)
        if not self.body.shows_reasoning:
            delta.reasoning = ""
        return super().events(delta)

    def last_events(self) -> Iterator[Json]:
        yield self._event(self._status, response=self.snapshot())

    def ping_event(self) -> Json:
        response = self.snapshot() | {"status": "in_progress"}
        # Some clients replace their copy of the response by this one, so it has the open item too.
        if len(self._finished_items) < len(self.segments):
            segment = self.segments[-1]
            if self._item_type(segment) in _SENT_WHOLE:
                segment = replace(segment, fragments=[])
            response["output"] = [*self._finished_items, self._item(segment, "in_progress")]
        if self.is_resumable:
            # It is no part of the stored stream, and so repeats the number of the last event.
            self._next_sequence_number -= 1
        return self._event("in_progress", response=response)

    def failure_event(self, error: RequestError) -> Json:
        code = "server_error" if error.status >= 500 else error.code or "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self.snapshot() | failure)

    def refuses_in_stream(self, error: RequestError, headers: Mapping[str, str]) -> bool:
        # Codex shortens its history only after a `response.failed`. It never reads a 400.
        is_codex = headers.get("originator", "").lower().startswith("codex")
        return is_codex and error.code == CONTEXT_LENGTH_EXCEEDED

    def start_events(self, segment: Segment) -> Iterator[Json]:
        item = self._item(segment, "in_progress")
        if segment.kind == "tool_call":
            yield self._event("output_item.added", output_index=segment.index, item=item)
            return
        without_part: Json = item | {"content": []}
        yield self._event("output_item.added", output_index=segment.index, item=without_part)
        yield self._item_event("content_part.added", segment, part=item["content"][0])

    def text_events(self, segment: Segment, text: str) -> Iterator[Json]:
        match self._item_type(segment):
            case "message":
                logprobs = self._take_logprobs()
                yield self._item_event("output_text.delta", segment, delta=text, logprobs=logprobs)
            case "reasoning":
                yield self._item_event("reasoning_text.delta", segment, delta=text)
            case "function_call":
                yield self._item_event("function_call_arguments.delta", segment, delta=text)

    def end_events(self, segment: Segment) -> Iterator[Json]:
        item = self._item(segment, self._status if self.last_delta else "completed")
        self._finished_items.append(item)
        match item["type"]:
            case "message":
                self._take_logprobs()
                part = item["content"][0]
                part["logprobs"] = self._message_logprobs
                self._message_logprobs = []
                done = {"text": part["text"], "logprobs": part["logprobs"]}
                yield self._item_event("output_text.done", segment, **done)
                yield self._item_event("content_part.done", segment, part=part)
            case "reasoning":
                part = item["content"][0]
                yield self._item_event("reasoning_text.done", segment, text=part["text"])
                yield self._item_event("content_part.done", segment, part=part)
            case "function_call":
                done = {"arguments": item["arguments"], "name": item["name"]}
                yield self._item_event("function_call_arguments.done", segment, **done)
            case "custom_tool_call":
                yield self._item_event("custom_tool_call_input.delta", segment, delta=item["input"])
                yield self._item_event("custom_tool_call_input.done", segment, input=item["input"])
        yield self._event("output_item.done", output_index=segment.index, item=item)

    @property
    def _status(self) -> str:
        if self.last_delta is None:
            return "in_progress"
        return "incomplete" if self.last_delta.finish_reason == "length" else "completed"

    def _item_type(self, segment: Segment) -> str:
        if segment.kind == "text":
            return "message"
        if segment.kind == "reasoning":
            return "reasoning"
        function = self._functions.get(segment.tool_call.name or "")
        if function and isinstance(function.tool, SearchTool):
            return "tool_search_call"
        if function and isinstance(function.tool, CustomTool):
            return "custom_tool_call"
        return "function_call"

    def _item_id(self, segment: Segment) -> str:
        return item_id(_ID_PREFIXES[self._item_type(segment)], self.id, segment.index)

    def _item(self, segment: Segment, status: str) -> Json:
        """Return a segment as an output item."""
        item_type = self._item_type(segment)
        item: Json = {"id": self._item_id(segment), "type": item_type, "status": status}
        text = segment.text
        if item_type == "message":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [part]}
        if item_type == "reasoning":
            if text and SEALED_REASONING in self.body.include:
                item["encrypted_content"] = self._context.seal.seal(text)
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        item["call_id"] = segment.tool_call.id
        if item_type == "tool_search_call":
            return item | {"arguments": arguments_object(text), "execution": "client"}
        function = self._functions.get(segment.tool_call.name or "")
        item["name"] = function.tool.name if function else segment.tool_call.name
        if function and function.namespace:
            item["namespace"] = function.namespace.name
        if item_type == "function_call":
            return item | {"arguments": text}
        return item | {"input": str(arguments_so_far(text).get(FREE_INPUT, ""))}

    def _take_logprobs(self) -> list[Json]:
        """Return the logprobs that no event has shown, and add them to the open message's."""
        logprobs: list[Json] = chat_logprobs(self._unshown_tokens, as_ids=False)["content"]
        self._unshown_tokens = []
        self._message_logprobs += logprobs
        return logprobs

    def _item_event(self, name: str, segment: Segment, /, **fields: Any) -> Json:
        """Return an event about the text or the arguments of an item."""
        position = {"item_id": self._item_id(segment), "output_index": segment.index}
        if segment.kind != "tool_call":
            position["content_index"] = 0
        return self._event(name, **position, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        number = self._next_sequence_number
        self._next_sequence_number += 1
        return {"type": f"response.{name}", "sequence_number": number, **fields}

    def _usage(self) -> Json:
        totals = self.progress.totals()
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
