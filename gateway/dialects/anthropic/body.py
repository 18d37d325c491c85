"""The bodies of POST /v1/messages and of counting its tokens."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import orjson
from pydantic import Discriminator, Field, Tag

from backends.contract.errors import RequestError
from backends.contract.messages import Message
from backends.contract.request import TOOL_NAME, Chat, Constraint, GenerationRequest, Tools
from backends.contract.sender import IgnoredFields
from gateway.dialects.anthropic.blocks import TextBlock, Turn, system_messages
from gateway.dialects.anthropic.encoder import MessageEncoder
from gateway.dialects.conversation import (
    THINK_IF_ABLE,
    function_tool,
    one_choice,
)
from gateway.dialects.hosted_tools import only_hosted_tools
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.sampling import SamplingFields
from gateway.dialects.tool_search import describe_found, with_deferred
from gateway.http.attachments import AttachmentField
from gateway.http.documents import Json
from gateway.http.fields import Counted, Integer, WireModel, agreed, check_at_most, unsupported
from gateway.serving.job import Job

_INLINE_DATA = {"base64": ["data"]}


class ClientTool(WireModel):
    reported_unless = {
        "cache_control": (),
        "eager_input_streaming": (True,),
        "allowed_callers": (["direct"],),
    }

    type: Literal["custom"] = "custom"
    name: str = Field(pattern=f"^{TOOL_NAME}$")
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = []
    strict: bool | None = None
    defer_loading: bool = Field(False, description="Show it only once a tool search finds it.")

    def definition(self) -> Json:
        examples = (f"Example: {orjson.dumps(example).decode()}" for example in self.input_examples)
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return function_tool(self.name, description, self.input_schema, self.strict)


class BuiltInTool(WireModel):
    """A tool that Anthropic runs, or whose schema its models were trained on."""

    type: str
    name: str = ""

    def unknown_fields(self) -> tuple[()]:
        return ()


def _kind_of_tool(tool: Any) -> str:
    is_built_in = isinstance(tool, dict) and tool.get("type") not in (None, "custom")
    return "built-in" if is_built_in else "client"


AnyTool = Annotated[
    Annotated[ClientTool, Tag("client")] | Annotated[BuiltInTool, Tag("built-in")],
    Discriminator(_kind_of_tool),
]


class ToolRule(WireModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(WireModel):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Integer | None = Field(default=None, ge=0, lt=2**31)
    display: str = "summarized"


class OutputFormat(WireModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(WireModel):
    effort: str | None = None
    format: OutputFormat | None = None


class CountBody(WireModel):
    refused_unless = {"container": (), "mcp_servers": ([],), "thread": ()}
    reported_unless = {
        "cache_control": (),
        "context_management": ({}, {"edits": []}),
        "service_tier": ("auto", "standard_only"),
        "speed": ("standard",),
        "inference_geo": (),
    }
    counted = {
        "messages": Counted(limit="messages", noun="messages"),
        "tools": Counted(limit="tools", noun="tools"),
    }
    attachments = (
        AttachmentField("messages.content.source", _INLINE_DATA),
        # Those in tool results.
        AttachmentField("messages.content.content.source", _INLINE_DATA),
    )

    model: str | None = None
    system: str | list[TextBlock] = ""
    messages: list[Turn] = Field(min_length=1)
    tools: list[AnyTool] = []
    tool_choice: ToolRule = ToolRule(type="auto")
    # Off unless it is asked for: clients take the first block for the answer.
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self, context: ParseContext) -> Chat:
        deferred = self._deferred_tools(context.ignored)
        messages = self._messages(deferred, context)
        continues = messages[-1]["role"] == "assistant"
        template_kwargs = dict(self.chat_template_kwargs)
        if self.thinking.type == "enabled":
            template_kwargs |= THINK_IF_ABLE
        elif self.thinking.type == "between_tools":
            context.ignored.add("thinking.type")
        return Chat(
            messages,
            template_kwargs,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            tools=with_deferred(self._tools(context.ignored), deferred),
            thinking=False if self._disables_thinking() else None,
            reasoning_effort=self.output_config.effort,
            thinking_budget=self.thinking.budget_tokens,
        )

    def _messages(self, deferred: dict[str, ClientTool], context: ParseContext) -> list[Message]:
        undescribed = dict(deferred)

        def describe_tool(name: str) -> str:
            # Once each, or a small body could make a huge prompt.
            tool = undescribed.pop(name, None)
            return describe_found([tool.definition()]) if tool else name

        messages = system_messages(self.system, context.ignored)
        for turn in self.messages:
            messages += turn.messages(describe_tool, context)
        limit = context.limits.messages
        check_at_most(len(messages), limit, "messages and tool results", "messages")
        # An empty last turn of the assistant asks for nothing to be continued.
        if len(messages) > 1 and messages[-1] == {"role": "assistant", "content": ""}:
            del messages[-1]
        return messages

    def _disables_thinking(self) -> bool:
        if "thinking" in self.model_fields_set:
            return self.thinking.type == "disabled"
        # The default gives way to template variables, which may switch it on.
        return not self.chat_template_kwargs

    def _deferred_tools(self, ignored: IgnoredFields) -> dict[str, ClientTool]:
        """Return the tools to leave off the list, if the model has a search for them."""
        own = [tool for tool in self.tools if isinstance(tool, ClientTool)]
        deferred = {tool.name: tool for tool in own if tool.defer_loading}
        search_is_hosted = any(tool.type.startswith("tool_search") for tool in self.tools)
        if deferred and (search_is_hosted or len(deferred) == len(own)):
            ignored.add("tools.defer_loading")
            return {}
        return deferred

    def _tools(self, ignored: IgnoredFields) -> Tools | None:
        rule = self.tool_choice
        definitions = []
        for tool in self.tools:
            if isinstance(tool, ClientTool):
                definitions.append(tool.definition())
            elif rule.type == "tool" and rule.name == tool.name:
                raise unsupported("tool_choice", f" for the built-in tool {tool.type!r:.60}")
            else:
                ignored.add(f"tools.{tool.type}")
        if self.tools and not definitions and rule.type != "none":
            raise only_hosted_tools(self.tools[0].type)
        if rule.type == "tool" and not rule.name:
            raise RequestError("tool_choice lacks the tool's name", param="tool_choice")
        choices = {"any": "required", "tool": {"function": {"name": rule.name}}}
        choice = choices.get(rule.type, rule.type)
        return Tools.chosen(definitions, choice, not rule.disable_parallel_tool_use)


class MessagesBody(SamplingFields, CountBody):
    refused_unless = {**SamplingFields.refused_unless, **CountBody.refused_unless}
    counted = {
        **SamplingFields.counted,
        **CountBody.counted,
        "stop_sequences": Counted(limit="stop_strings", noun="stop strings"),
    }

    max_tokens: Integer
    stop_sequences: list[str] = []
    stream: bool = False
    metadata: dict[str, Any] | None = None

    def to_request(self, context: ParseContext) -> GenerationRequest:
        self.stop = agreed(stop_sequences=self.stop_sequences or None, stop=self.stop or None) or []
        output = agreed(output_config=self.output_config.format, output_format=self.output_format)
        constraint = Constraint("json", output.schema_, "output_config") if output else None
        chat = self.chat(context)
        return one_choice(
            chat, self.sampling(self.max_tokens), context.limits, constraint=constraint
        )


def parse_messages(body: MessagesBody, context: ParseContext) -> ParsedRequest:
    request = body.to_request(context)
    encoder = MessageEncoder(context, hides_reasoning=body.thinking.display == "omitted")
    return ParsedRequest(Job(body.model, [request]), encoder, body.stream)
