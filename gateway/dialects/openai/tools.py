"""The request fields for tools."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from backends.contract.request import TOOL_NAME, Tools
from gateway.http.fields import WireModel


class Function(WireModel):
    reported_unless = {"cache_control": ()}

    name: str = Field(pattern=f"^{TOOL_NAME}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def unknown_fields(self) -> tuple[()]:
        # Templates print a function whole.
        return ()

    def definition(self) -> dict[str, Any]:
        """Return the tool object that has this function."""
        function = self.model_dump(exclude_none=True, exclude=set(self.reported_unless))
        return {"type": "function", "function": function}


class Tool(WireModel):
    reported_unless = {"cache_control": ()}

    type: Literal["function"]
    function: Function


class FunctionName(WireModel):
    name: str


class NamedToolChoice(WireModel):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["auto", "none", "required"] | NamedToolChoice


class ToolFields(WireModel):
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def chosen_tools(self) -> Tools | None:
        definitions = [tool.function.definition() for tool in self.tools]
        choice = self.tool_choice
        named = choice if isinstance(choice, str) else choice.model_dump()
        return Tools.chosen(definitions, named, self.parallel_tool_calls)
