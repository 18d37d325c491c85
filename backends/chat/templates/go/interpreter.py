"""Runs the tree of a Go template."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any, TypeAlias

from backends.chat.templates.go.functions import DAYS_AGO, FUNCTIONS, as_text
from backends.chat.templates.go.syntax import (
    Block,
    Call,
    Constant,
    Fields,
    GoTemplateError,
    Jump,
    Node,
    Operand,
    Pipeline,
)

FUNCTION_NAMES = frozenset({*FUNCTIONS, *DAYS_AGO, "and", "or"})
# The variables of a block and of those around it. The dot is among them, with no name.
Scope: TypeAlias = ChainMap[str, Any]
_DOT = ""
# No variable can have this name.
_TODAY = "today"


def execute(nodes: list[Node], values: Mapping[str, Any], today: date) -> str:
    output: list[str] = []
    _run(nodes, ChainMap({_DOT: values, "$": values, _TODAY: today}), output)
    return "".join(output)


def _run(nodes: list[Node], scope: Scope, output: list[str]) -> Jump | None:
    """Add what the nodes write to `output`. Return the `break` or `continue` that ended them."""
    for node in nodes:
        if isinstance(node, str):
            output.append(node)
        elif isinstance(node, Jump):
            return node
        elif isinstance(node, Block):
            if jump := _run_block(node, scope.new_child(), output):
                return jump
        elif node.variables:
            _assign(node, [_evaluate(node, scope)], scope)
        else:
            output.append(as_text(_evaluate(node, scope)))
    return None


def _run_block(block: Block, scope: Scope, output: list[str]) -> Jump | None:
    value = _evaluate(block.pipeline, scope)
    if block.keyword != "range":
        _assign(block.pipeline, [value], scope)
    if not value:
        return _run(block.otherwise, scope, output)
    if block.keyword == "with":
        scope[_DOT] = value
    if block.keyword != "range":
        return _run(block.body, scope, output)
    items = sorted(value.items()) if isinstance(value, Mapping) else enumerate(value)
    for key, item in items:
        inner = scope.new_child({_DOT: item})
        _assign(block.pipeline, [key, item], inner)
        if _run(block.body, inner, output) == Jump("break"):
            break
    return None


def _assign(pipeline: Pipeline, values: list[Any], scope: Scope) -> None:
    """Give a pipeline's variables the last of the values: with one, `range` gives only the item."""
    for name, value in zip(reversed(pipeline.variables), reversed(values), strict=False):
        holder = scope if pipeline.declares else _holder_of(name, scope)
        holder[name] = value


def _holder_of(name: str, scope: Scope) -> Any:
    for variables in scope.maps:
        if name in variables:
            return variables
    raise GoTemplateError(f"the variable {name} is not declared")


def _evaluate(pipeline: Pipeline, scope: Scope) -> Any:
    first, *later = pipeline.stages
    value = _value_of(first, scope)
    for stage in later:
        if not isinstance(stage, Call):
            raise GoTemplateError("only a function can follow a |")
        value = _value_of(Call(stage.function, (*stage.arguments, Constant(value))), scope)
    return value


def _value_of(operand: Operand, scope: Scope) -> Any:
    if isinstance(operand, Constant):
        return operand.value
    if isinstance(operand, Fields):
        return _field_value(operand, scope)
    arguments = (_value_of(argument, scope) for argument in operand.arguments)
    if operand.function in DAYS_AGO:
        return (scope[_TODAY] - timedelta(DAYS_AGO[operand.function])).isoformat()
    if operand.function in FUNCTIONS:
        return FUNCTIONS[operand.function](*arguments)
    # `or` stops at the first argument that is true, and `and` at the first that is not.
    value = None
    for value in arguments:
        if bool(value) == (operand.function == "or"):
            break
    return value


def _field_value(fields: Fields, scope: Scope) -> Any:
    root = fields.root
    value = _evaluate(root, scope) if isinstance(root, Pipeline) else _holder_of(root, scope)[root]
    for name in fields.names:
        if not isinstance(value, Mapping):
            return None
        # Tools stay the JSON that they came as, whose keys start in lower case.
        value = value[name] if name in value else value.get(name[0].lower() + name[1:])
    return value
