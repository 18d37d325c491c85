"""Functions, custom tools and namespaces, as the functions that a model knows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from backends.contract.errors import RequestError
from backends.contract.request import FREE_INPUT, TOOL_NAME, Tools
from gateway.dialects.conversation import function_tool
from gateway.dialects.reply import Json
from gateway.dialects.tool_search import only_hosted_tools, with_deferred
from gateway.http.fields import WireModel, check_at_most, unsupported

TOOL_SEARCH = "tool_search"
_CALLABLE = ("function", "custom")
_ONE_STRING = {
    "type": "object",
    "properties": {FREE_INPUT: {"type": "string"}},
    "required": [FREE_INPUT],
}


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class NamedTool(WireModel):
    hints = {"allowed_callers": (["direct"],), "output_schema": ()}

    name: str = Field(pattern=f"^{TOOL_NAME}$")
    description: str | None = None
    defer_loading: bool | None = Field(None, description="Show it only once a search finds it.")


class FunctionTool(NamedTool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FreeText(WireModel):
    type: Literal["text"]


class InputGrammar(WireModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(NamedTool):
    type: Literal["custom"]
    format: FreeText | InputGrammar = Field(FreeText(type="text"), discriminator="type")


class Namespace(NamedTool):
    type: Literal["namespace"]
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class SearchTool(WireModel):
    """The client's own search for deferred tools. The model sees it as a function."""

    name: ClassVar[str] = TOOL_SEARCH

    type: Literal["tool_search"]
    execution: Literal["client"] = Field(description="Who runs the search.")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class HostedTool(WireModel):
    """OpenAI runs it, or has trained its models on its schema."""

    type: str

    def strangers(self) -> tuple[()]:
        return ()


def _kind_of_tool(tool: Any) -> str:
    fields = tool if isinstance(tool, dict) else getattr(tool, "__dict__", {})
    kind = fields.get("type")
    if kind == TOOL_SEARCH and fields.get("execution") == "client":
        return "search tool"
    return f"{kind} tool" if kind in (*_CALLABLE, "namespace") else "hosted tool"


OfferedTool = Annotated[
    Annotated[FunctionTool, Tag("function tool")]
    | Annotated[CustomTool, Tag("custom tool")]
    | Annotated[Namespace, Tag("namespace tool")]
    | Annotated[SearchTool, Tag("search tool")]
    | Annotated[HostedTool, Tag("hosted tool")],
    Discriminator(_kind_of_tool),
]


class ToolName(WireModel):
    type: str
    name: str = ""
    namespace: str | None = None


class ChosenTools(ToolName):
    """One tool, or with the type `allowed_tools` several."""

    mode: Literal["auto", "required"] = "required"
    tools: list[ToolName] = []


@dataclass(frozen=True)
class Callee:
    tool: FunctionTool | CustomTool | SearchTool
    namespace: Namespace | None = None

    @property
    def is_deferred(self) -> bool:
        if isinstance(self.tool, SearchTool):
            return False
        return bool(self.tool.defer_loading or (self.namespace and self.namespace.defer_loading))

    @property
    def name(self) -> str:
        return full_name(self.namespace.name if self.namespace else None, self.tool.name)

    @property
    def grammar(self) -> InputGrammar | None:
        form = self.tool.format if isinstance(self.tool, CustomTool) else None
        return form if isinstance(form, InputGrammar) else None

    def definition(self) -> Json:
        tool, is_first = self.tool, self.namespace and self.tool is self.namespace.tools[0]
        about = [
            self.namespace.description if self.namespace and is_first else "",
            tool.description,
        ]
        if grammar := self.grammar:
            about += [
                f"The {FREE_INPUT} follows this {grammar.syntax} grammar:",
                grammar.definition,
            ]
        description = "\n".join(filter(None, about)) or None
        if isinstance(tool, CustomTool):
            return function_tool(self.name, description, _ONE_STRING, None)
        strict = tool.strict if isinstance(tool, FunctionTool) else None
        return function_tool(self.name, description, tool.parameters, strict)


class Toolbox:
    def __init__(
        self,
        offered: Sequence[OfferedTool],
        found: Sequence[OfferedTool],
        most: int,
        note_ignored: Callable[[str], object],
    ) -> None:
        """`found` are the tools that searches in the history have returned."""
        self._hosted = [tool.type for tool in offered if isinstance(tool, HostedTool)]
        for kind in self._hosted:
            note_ignored(f"tools.{kind}")
        self._all = list(callees_of(offered))
        self._deferred = {each.name for each in self._all if each.is_deferred}
        if self._deferred and not any(isinstance(tool, SearchTool) for tool in offered):
            # The model could never find them.
            note_ignored("tools.defer_loading")
            self._deferred.clear()
        names = {each.name for each in self._all}
        further = {each.name: each for each in callees_of(found) if each.name not in names}
        self._all += further.values()
        self._deferred.update(further)
        check_at_most(len(self._all), most, "tools", "tools")
        self.by_name = {each.name: each for each in self._all}

    def chosen(self, choice: str | ChosenTools, *, parallel: bool) -> Tools | None:
        callees, rule = self._all, choice
        if isinstance(choice, ChosenTools) and choice.type == "allowed_tools":
            names = {self._find(each).name for each in choice.tools if each.type in _CALLABLE}
            callees, rule = [each for each in callees if each.name in names], choice.mode
        named = (
            {"function": {"name": self._find(rule).name}} if isinstance(rule, ToolName) else rule
        )
        if self._hosted and not callees and rule != "none":
            raise only_hosted_tools(self._hosted[0])
        tools = Tools.chosen([each.definition() for each in callees], named, parallel)
        grammars: dict[str, tuple[Literal["grammar", "regex"], str]] = {
            each.name: ("grammar" if grammar.syntax == "lark" else "regex", grammar.definition)
            for each in callees
            if (grammar := each.grammar)
        }
        return with_deferred(tools and replace(tools, input_grammars=grammars), self._deferred)

    def _find(self, wanted: ToolName) -> Callee:
        if wanted.type not in _CALLABLE:
            raise unsupported("tool_choice", f" for the hosted tool {wanted.type!r:.60}")
        if found := self.by_name.get(full_name(wanted.namespace, wanted.name)):
            return found
        nested = [each for each in self._all if each.tool.name == wanted.name]
        if wanted.namespace or len(nested) != 1:
            raise RequestError("tool_choice must name exactly one of tools", param="tool_choice")
        return nested[0]


def callees_of(offered: Sequence[OfferedTool]) -> Iterator[Callee]:
    for tool in offered:
        if isinstance(tool, Namespace):
            yield from (Callee(each, tool) for each in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield Callee(tool)
