"""The request fields for tools, structured output and reasoning."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.request import Constraint, Tools
from gateway.http.fields import WireModel


class Function(WireModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(WireModel):
    type: Literal["function"]
    function: Function


class FunctionName(WireModel):
    name: str


class NamedToolChoice(WireModel):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["auto", "none", "required"] | NamedToolChoice


def to_tools(tools: list[Tool], choice: ToolChoice, parallel: bool) -> Tools | None:
    names = [tool.function.name for tool in tools]
    if len(set(names)) < len(names):
        raise RequestError("two tools have the same name", param="tools")
    definitions = [tool.model_dump(exclude_none=True) for tool in tools]
    if isinstance(choice, NamedToolChoice):
        if choice.function.name not in names:
            raise RequestError("tool_choice names a function that tools lacks", param="tool_choice")
        return Tools(definitions, "required", parallel=False, only=choice.function.name)
    if choice == "required" and not tools:
        raise RequestError('tool_choice "required" needs tools', param="tool_choice")
    return Tools(definitions, choice, parallel) if tools and choice != "none" else None


class JsonSchema(WireModel):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(WireModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraints(self) -> list[Constraint]:
        if self.type != "json_schema":
            any_object = Constraint("json", {"type": "object"}, "response_format")
            return [any_object] if self.type == "json_object" else []
        if self.json_schema is None:
            raise RequestError("response_format lacks its json_schema", param="response_format")
        return [Constraint("json", self.json_schema.schema_, "response_format")]


class StructuredOutputs(WireModel):
    refused = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (True, False),
    }

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = None

    def constraints(self) -> list[Constraint]:
        schema = {"type": "object"} if self.json_object and self.json_ is None else self.json_
        given = {
            "json": schema,
            "regex": self.regex,
            "choice": self.choice,
            "grammar": self.grammar,
        }
        if not (found := Constraint.all_in(given, "structured_outputs")):
            message = "structured_outputs needs one of json, json_object, regex, choice and grammar"
            raise RequestError(message, param="structured_outputs")
        return found


class Reasoning(WireModel):
    refused = {"max_tokens": (), "exclude": (False,), "summary": ()}

    enabled: bool | None = None
    effort: str | None = None


class ThinkingSwitch(WireModel):
    refused = {"budget_tokens": ()}

    type: Literal["enabled", "disabled"]
