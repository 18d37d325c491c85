"""The body of POST /v1/responses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.request import Chat, Constraint, GenerationRequest
from gateway.config.schema import Limits
from gateway.dialects.conversation import OpenSeal, objects_under, one_choice
from gateway.dialects.limits import check_top_logprobs
from gateway.dialects.openai.reasoning import ThinkingFields
from gateway.dialects.responses.items import InputItem, MessageItem, SearchResultItem, messages_of
from gateway.dialects.responses.tools import ChosenTools, OfferedTool, Toolbox
from gateway.dialects.sampling import SamplingFields
from gateway.http.fields import Integer, WireModel

SEALED_THOUGHTS, LOGPROBS = "reasoning.encrypted_content", "message.output_text.logprobs"
# This API's names for the fields that a backend refuses or reports.
FIELD_NAMES = {
    "messages": "input",
    "messages.image": "input.input_image",
    "messages.file": "input.input_file",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}
# Where a part or an item of each type has its picture or its file.
_ATTACHMENT_KEYS = {
    "input_image": "image_url",
    "input_file": "file_data",
    "image_generation_call": "result",
}


class TextFormat(WireModel):
    # The model is not shown the schema.
    hints = {"description": ("",)}

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def constraint(self) -> Constraint | None:
        if self.type == "json_schema" and self.schema_ is None:
            raise RequestError("text.format lacks its schema", param="text")
        schema = {"type": "object"} if self.schema_ is None else self.schema_
        return None if self.type == "text" else Constraint("json", schema, "text.format")


class TextConfig(WireModel):
    hints = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat(type="text")


class ResponsesBody(SamplingFields, ThinkingFields):
    refused = {
        **SamplingFields.refused,
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "moderation": (),
    }
    hints = {
        "service_tier": ("auto", "default"),
        "prompt_cache_retention": ("in_memory", "in-memory"),
        "prompt_cache_options": ({},),
        "stream_options": ({}, {"include_obfuscation": False}),
        "context_management": ([],),
        # It counts hosted tools only.
        "max_tool_calls": (),
    }
    counted = {
        **SamplingFields.counted,
        "input": ("messages", "input items"),
        "tools": ("tools", "tools"),
    }

    model: str | None = None
    instructions: str | None = None
    input: str | list[InputItem] = []
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Integer | None = Field(None, ge=0, lt=2**31)
    tools: list[OfferedTool] = []
    tool_choice: Literal["auto", "none", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    include: list[str] = []
    top_logprobs: Integer = 0
    truncation: Literal["auto", "disabled"] | None = None
    cache_salt: str = ""
    # Labels for the caller's own records, which ask nothing of the reply.
    metadata: dict[str, Any] = {}
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @classmethod
    def media_in(cls, document: dict[str, Any]) -> Iterator[str]:
        for item in objects_under(document, "input"):
            for part in (item, *objects_under(item, "content", "output")):
                key = _ATTACHMENT_KEYS.get(str(part.get("type")))
                if key and isinstance(part.get(key), str):
                    yield part[key]

    @property
    def items(self) -> list[InputItem]:
        given = self.input
        return [MessageItem(role="user", content=given)] if isinstance(given, str) else given

    def toolbox(self, limits: Limits, note_ignored: Callable[[str], object]) -> Toolbox:
        searches = (item for item in self.items if isinstance(item, SearchResultItem))
        found = [tool for search in searches for tool in search.tools]
        return Toolbox(self.tools, found, limits.tools, note_ignored)

    def chat(self, toolbox: Toolbox, open_seal: OpenSeal) -> Chat:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := messages + messages_of(self.items, open_seal)):
            raise RequestError("input must have at least one item", param="input")
        chat = Chat(
            messages,
            tools=toolbox.chosen(self.tool_choice, parallel=self.parallel_tool_calls),
            truncate=None if self.truncation is None else self.truncation == "auto",
        )
        return self.with_thinking(chat)

    def to_request(
        self, toolbox: Toolbox, limits: Limits, open_seal: OpenSeal
    ) -> GenerationRequest:
        check_top_logprobs("top_logprobs", self.top_logprobs, limits)
        return one_choice(
            self.chat(toolbox, open_seal),
            self.sampling(self.max_output_tokens),
            limits,
            constraint=self.text.format.constraint(),
            logprobs=self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None,
            cache_salt=self.cache_salt,
        )
