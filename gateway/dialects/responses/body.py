"""The body of POST /v1/responses."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.messages import Message
from backends.contract.request import Chat, Constraint, GenerationRequest
from gateway.dialects.conversation import one_choice
from gateway.dialects.limits import check_top_logprobs
from gateway.dialects.openai.reasoning import ThinkingFields
from gateway.dialects.parsing import ParseContext
from gateway.dialects.responses.items import InputItem, MessageItem, SearchResultItem, messages_of
from gateway.dialects.responses.tools import ChosenTools, OfferedTool, Toolbox
from gateway.dialects.sampling import SamplingFields
from gateway.http.attachments import AttachmentField
from gateway.http.fields import Counted, Integer, WireModel

# The values of `include` that we honour.
SEALED_REASONING = "reasoning.encrypted_content"
LOGPROBS = "message.output_text.logprobs"
# This API's names for the fields that a backend refuses or reports.
FIELD_NAMES = {
    "messages": "input",
    "messages.image": "input.input_image",
    "messages.file": "input.input_file",
    "messages.file.pages": "input.input_file.pages",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}
# Where a part or an item of each type has its picture or its file.
_DATA_BY_TYPE = {
    "input_image": ["image_url"],
    "input_file": ["file_data"],
    "image_generation_call": ["result"],
}


class TextFormat(WireModel):
    # The model is not shown the schema.
    reported_unless = {"description": ("",)}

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
    reported_unless = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat(type="text")


class ResponsesBody(SamplingFields, ThinkingFields):
    refused_unless = {
        **SamplingFields.refused_unless,
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "moderation": (),
    }
    reported_unless = {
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
        "input": Counted(limit="messages", noun="input items"),
        "tools": Counted(limit="tools", noun="tools"),
    }
    attachments = (
        AttachmentField("input", _DATA_BY_TYPE),
        AttachmentField("input.content", _DATA_BY_TYPE),
        AttachmentField("input.output", _DATA_BY_TYPE),
    )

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
    # Labels for the client's own records, which ask nothing of the reply.
    metadata: dict[str, Any] = {}
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def items(self) -> list[InputItem]:
        given = self.input
        return [MessageItem(role="user", content=given)] if isinstance(given, str) else given

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or LOGPROBS in self.include

    def toolbox(self, context: ParseContext) -> Toolbox:
        searches = (item for item in self.items if isinstance(item, SearchResultItem))
        searched_tools = [tool for search in searches for tool in search.tools]
        return Toolbox(self.tools, searched_tools, context)

    def chat(self, toolbox: Toolbox, context: ParseContext) -> Chat:
        messages: list[Message] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        messages += messages_of(self.items, context)
        if not messages:
            raise RequestError("input must have at least one item", param="input")
        chat = Chat(
            messages,
            tools=toolbox.chosen(self.tool_choice, parallel=self.parallel_tool_calls),
            truncate=None if self.truncation is None else self.truncation == "auto",
        )
        return self.with_thinking(chat)

    def to_request(self, toolbox: Toolbox, context: ParseContext) -> GenerationRequest:
        check_top_logprobs("top_logprobs", self.top_logprobs, context.limits)
        for name in sorted(set(self.include) - {SEALED_REASONING, LOGPROBS}):
            context.ignored.add(f"include.{name}")
        return one_choice(
            self.chat(toolbox, context),
            self.sampling(self.max_output_tokens),
            context.limits,
            constraint=self.text.format.constraint(),
            logprobs=self.top_logprobs if self.wants_logprobs else None,
            cache_salt=self.cache_salt,
        )
