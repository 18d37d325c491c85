"""The bodies of POST /v1/messages and of counting its tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import orjson
from pydantic import Discriminator, Field, Tag

from backends.contract.errors import RequestError
from backends.contract.request import TOOL_NAME, Chat, Constraint, GenerationRequest, Tools
from gateway.config.schema import Limits
from gateway.dialects.anthropic.blocks import TextBlock, Turn, system_message
from gateway.dialects.conversation import (
    THINK_IF_ABLE,
    OpenSeal,
    function_tool,
    objects_under,
    one_choice,
)
from gateway.dialects.reply import Json
from gateway.dialects.sampling import SamplingFields
from gateway.dialects.tool_search import describe_found, only_hosted_tools, with_deferred
from gateway.http.fields import Integer, WireModel, agreed, check_at_most, unsupported

_ATTACHMENTS = ("image", "document")


class ClientTool(WireModel):
    hints = {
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
        examples = (f"Example: {orjson.dumps(each).decode()}" for each in self.input_examples)
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return function_tool(self.name, description, self.input_schema, self.strict)


class BuiltInTool(WireModel):
    """Anthropic runs it, or has trained its models on its schema."""

    type: str
    name: str = ""

    def strangers(self) -> tuple[()]:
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
    refused = {"container": (), "mcp_servers": ([],), "thread": ()}
    hints = {
        "cache_control": (),
        "context_management": ({}, {"edits": []}),
        "service_tier": ("auto", "standard_only"),
        "speed": ("standard",),
        "inference_geo": (),
    }
    counted = {"messages": ("messages", "messages"), "tools": ("tools", "tools")}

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

    @classmethod
    def media_in(cls, document: dict[str, Any]) -> Iterator[str]:
        for turn in objects_under(document, "messages"):
            for block in objects_under(turn, "content"):
                for each in (block, *objects_under(block, "content")):
                    source = each.get("source") if each.get("type") in _ATTACHMENTS else None
                    is_inline = isinstance(source, dict) and source.get("type") == "base64"
                    if source and is_inline and isinstance(data := source.get("data"), str):
                        yield data

    def chat(
        self, limits: Limits, note_ignored: Callable[[str], object], open_seal: OpenSeal
    ) -> Chat:
        deferred = self._deferred_tools(note_ignored)
        undescribed = dict(deferred)

        def describe_tool(name: str) -> str:
            # Once each, or a small body could make a huge prompt.
            tool = undescribed.pop(name, None)
            return describe_found([tool.definition()]) if tool else name

        messages = system_message(self.system, note_ignored)
        for turn in self.messages:
            messages += turn.messages(describe_tool, open_seal)
        check_at_most(len(messages), limits.messages, "messages and tool results", "messages")
        if messages[1:] and messages[-1] == {"role": "assistant", "content": ""}:
            del messages[-1]
        continues, kind = messages[-1]["role"] == "assistant", self.thinking.type
        if kind == "between_tools":
            note_ignored("thinking.type")
        is_off = kind == "disabled" and (
            "thinking" in self.model_fields_set or not self.chat_template_kwargs
        )
        return Chat(
            messages,
            self.chat_template_kwargs | (THINK_IF_ABLE if kind == "enabled" else {}),
            add_generation_prompt=not continues,
            continue_final_message=continues,
            tools=with_deferred(self._tools(note_ignored), deferred),
            thinking=False if is_off else None,
            reasoning_effort=self.output_config.effort,
            thinking_budget=self.thinking.budget_tokens,
        )

    def _deferred_tools(self, note_ignored: Callable[[str], object]) -> dict[str, ClientTool]:
        """The tools to leave off the list, unless the model has no search that could find them."""
        own = [tool for tool in self.tools if isinstance(tool, ClientTool)]
        deferred = {tool.name: tool for tool in own if tool.defer_loading}
        search_is_hosted = any(tool.type.startswith("tool_search") for tool in self.tools)
        if deferred and (search_is_hosted or len(deferred) == len(own)):
            note_ignored("tools.defer_loading")
            return {}
        return deferred

    def _tools(self, note_ignored: Callable[[str], object]) -> Tools | None:
        rule, definitions = self.tool_choice, []
        for tool in self.tools:
            if isinstance(tool, ClientTool):
                definitions.append(tool.definition())
            elif rule.type == "tool" and rule.name == tool.name:
                raise unsupported("tool_choice", f" for the built-in tool {tool.type!r:.60}")
            else:
                note_ignored(f"tools.{tool.type}")
        if self.tools and not definitions and rule.type != "none":
            raise only_hosted_tools(self.tools[0].type)
        if rule.type == "tool" and not rule.name:
            raise RequestError("tool_choice lacks the tool's name", param="tool_choice")
        choices = {"any": "required", "tool": {"function": {"name": rule.name}}}
        choice = choices.get(rule.type, rule.type)
        return Tools.chosen(definitions, choice, not rule.disable_parallel_tool_use)


class MessagesBody(SamplingFields, CountBody):
    refused = {**SamplingFields.refused, **CountBody.refused}
    counted = {
        **SamplingFields.counted,
        **CountBody.counted,
        "stop_sequences": ("stop_strings", "stop strings"),
    }

    max_tokens: Integer
    stop_sequences: list[str] = []
    stream: bool = False
    metadata: dict[str, Any] | None = None

    def to_request(
        self, limits: Limits, note_ignored: Callable[[str], object], open_seal: OpenSeal
    ) -> GenerationRequest:
        self.stop = agreed(stop_sequences=self.stop_sequences or None, stop=self.stop or None) or []
        form = agreed(output_config=self.output_config.format, output_format=self.output_format)
        return one_choice(
            self.chat(limits, note_ignored, open_seal),
            self.sampling(self.max_tokens),
            limits,
            constraint=Constraint("json", form.schema_, "output_config") if form else None,
        )
