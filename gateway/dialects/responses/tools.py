"""Functions, custom tools and namespaces, as the functions that a model knows."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from backends.contract.errors import RequestError
from backends.contract.request import FREE_INPUT, TOOL_NAME, Tools
from gateway.dialects.conversation import function_tool
from gateway.dialects.hosted_tools import only_hosted_tools
from gateway.dialects.parsing import ParseContext
from gateway.dialects.tool_search import with_deferred
from gateway.http.documents import Json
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
    reported_unless = {"allowed_callers": (["direct"],), "output_schema": ()}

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
    """A tool that OpenAI runs, or whose schema its models were trained on."""

    type: str

    def unknown_fields(self) -> tuple[()]:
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
class ModelFunction:
    """A tool that the client runs, as the function that the model sees."""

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
        if isinstance(self.tool, CustomTool) and isinstance(self.tool.format, InputGrammar):
            return self.tool.format
        return None

    def definition(self, *, with_namespace: bool) -> Json:
        tool = self.tool
        description = self._description(with_namespace)
        if isinstance(tool, CustomTool):
            return function_tool(self.name, description, _ONE_STRING, None)
        strict = tool.strict if isinstance(tool, FunctionTool) else None
        return function_tool(self.name, description, tool.parameters, strict)

    def _description(self, with_namespace: bool) -> str | None:
        lines = []
        if self.namespace and with_namespace:
            lines.append(self.namespace.description)
        lines.append(self.tool.description)
        if grammar := self.grammar:
            lines.append(f"The {FREE_INPUT} follows this {grammar.syntax} grammar:")
            lines.append(grammar.definition)
        return "\n".join(filter(None, lines)) or None


class Toolbox:
    """All functions of one request: those it offers, and those that its searches have returned."""

    def __init__(
        self,
        offered: Sequence[OfferedTool],
        searched: Sequence[OfferedTool],
        context: ParseContext,
    ) -> None:
        self._hosted_types = [tool.type for tool in offered if isinstance(tool, HostedTool)]
        for hosted_type in self._hosted_types:
            context.ignored.add(f"tools.{hosted_type}")

        self._functions = list(functions_of(offered))
        self._deferred = {function.name for function in self._functions if function.is_deferred}
        searches = (
            function for function in self._functions if isinstance(function.tool, SearchTool)
        )
        self._search = next(searches, None)
        if self._deferred and self._search is None:
            # The model could never find them.
            context.ignored.add("tools.defer_loading")
            self._deferred.clear()

        offered_names = {function.name for function in self._functions}
        only_searched = {
            function.name: function
            for function in functions_of(searched)
            if function.name not in offered_names
        }
        self._functions += only_searched.values()
        self._deferred.update(only_searched)
        check_at_most(len(self._functions), context.limits.tools, "tools", "tools")
        self.by_name = {function.name: function for function in self._functions}

    def chosen(self, choice: str | ChosenTools, *, parallel: bool) -> Tools | None:
        """Return the tools that the request's `tool_choice` lets the model use."""
        functions = self._functions
        rule: str | Json
        if isinstance(choice, str):
            rule = choice
        elif choice.type == "allowed_tools":
            allowed = {self._find(tool).name for tool in choice.tools if self._is_callable(tool)}
            functions = [function for function in functions if function.name in allowed]
            rule = choice.mode
        else:
            rule = {"function": {"name": self._find(choice).name}}
        if self._hosted_types and not functions and rule != "none":
            raise only_hosted_tools(self._hosted_types[0])
        tools = Tools.chosen(definitions_of(functions, self._deferred), rule, parallel)
        if tools is None:
            return None
        tools = replace(tools, input_grammars=_input_grammars(functions))
        return with_deferred(tools, self._deferred)

    def _is_callable(self, wanted: ToolName) -> bool:
        """Tell whether `tool_choice` names a type of tool that the client runs."""
        is_search = self._search is not None and wanted.type == self._search.tool.type
        return is_search or wanted.type in _CALLABLE

    def _find(self, wanted: ToolName) -> ModelFunction:
        """Return the function that `tool_choice` names. Its namespace may be left out."""
        if not self._is_callable(wanted):
            raise unsupported("tool_choice", f" for the hosted tool {wanted.type!r:.60}")
        if self._search and wanted.type == self._search.tool.type:
            return self._search
        if function := self.by_name.get(full_name(wanted.namespace, wanted.name)):
            return function
        nested = [function for function in self._functions if function.tool.name == wanted.name]
        if wanted.namespace or len(nested) != 1:
            raise RequestError("tool_choice must name exactly one of tools", param="tool_choice")
        return nested[0]


def definitions_of(functions: Sequence[ModelFunction], deferred: Container[str] = ()) -> list[Json]:
    """Return the functions' definitions. A namespace is described with its first listed one."""
    described = set()
    definitions = []
    for function in functions:
        namespace = function.namespace.name if function.namespace else None
        definitions.append(function.definition(with_namespace=namespace not in described))
        if function.name not in deferred:
            described.add(namespace)
    return definitions


def functions_of(offered: Sequence[OfferedTool]) -> Iterator[ModelFunction]:
    """Yield the function of each tool that the client runs, in namespaces too."""
    for tool in offered:
        if isinstance(tool, Namespace):
            yield from (ModelFunction(member, tool) for member in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield ModelFunction(tool)


def _input_grammars(
    functions: list[ModelFunction],
) -> dict[str, tuple[Literal["grammar", "regex"], str]]:
    grammars: dict[str, tuple[Literal["grammar", "regex"], str]] = {}
    for function in functions:
        if grammar := function.grammar:
            is_lark = grammar.syntax == "lark"
            grammars[function.name] = ("grammar" if is_lark else "regex", grammar.definition)
    return grammars
