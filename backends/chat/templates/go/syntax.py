"""Parses a Go template into a tree."""

from __future__ import annotations

import ast
import re
from collections import deque
from dataclasses import dataclass
from typing import Any, TypeAlias

_STRING = r'"(?:[^"\\]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{(-\s)?(/\*.*?\*/|(?:{_STRING}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
# Fields that follow a closing parenthesis belong to it.
_WORD = re.compile(rf"{_STRING}|:=|\)[.\w]*|[-+$.\w]+|\S")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_CONSTANTS = {"true": True, "false": False, "nil": None}
_SPACE = " \t\r\n"


class GoTemplateError(ValueError):
    pass


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Fields:
    """A value and a chain of its fields, as `.Role`, `$.Messages` or `(index . 0).Role`."""

    # A variable's name, "" for the dot, or what stands in parentheses.
    root: str | Pipeline
    names: tuple[str, ...]


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Operand, ...] = ()


@dataclass(frozen=True)
class Pipeline:
    """Operands, of which each is the last argument of the next, and the variables to set."""

    stages: tuple[Operand, ...]
    variables: tuple[str, ...] = ()
    declares: bool = False


@dataclass(frozen=True)
class Block:
    # if, with or range.
    keyword: str
    pipeline: Pipeline
    body: list[Node]
    otherwise: list[Node]


@dataclass(frozen=True)
class Jump:
    # break or continue.
    keyword: str


Operand: TypeAlias = Constant | Fields | Call
Node: TypeAlias = str | Pipeline | Block | Jump


def parse(source: str, functions: frozenset[str]) -> list[Node]:
    """Return a template's nodes. It may call only these `functions`."""
    parser = _Parser(source, functions)
    try:
        nodes, ending = parser.nodes()
        if ending:
            raise GoTemplateError(f"{ending[0]!r} closes nothing")
    except (GoTemplateError, RecursionError) as error:
        raise GoTemplateError(f"line {parser.line}: {error}") from error
    return nodes


class _Parser:
    def __init__(self, source: str, functions: frozenset[str]) -> None:
        self._source = source
        self._functions = functions
        self._position = 0
        self._trims_next_text = False

    @property
    def line(self) -> int:
        return self._source.count("\n", 0, self._position) + 1

    def nodes(self) -> tuple[list[Node], deque[str]]:
        """Parse up to an `end`, an `else` or the end of the source. Return that action too."""
        nodes: list[Node] = []
        while self._position < len(self._source):
            text, words = self._next_action()
            nodes.append(text)
            if not words:
                continue
            if words[0] in ("end", "else"):
                return nodes, words
            if words[0] in ("if", "with", "range"):
                nodes.append(self._block(words))
            elif words[0] in ("break", "continue"):
                nodes.append(Jump(words[0]))
            else:
                nodes.append(self._whole_pipeline(words))
        return nodes, deque()

    def _next_action(self) -> tuple[str, deque[str]]:
        """Return the text before the next action, and the action's words."""
        before, opening, _ = self._source[self._position :].partition("{{")
        self._position += len(before)
        text = before.lstrip(_SPACE) if self._trims_next_text else before
        if not opening:
            return text, deque()
        action = _ACTION.match(self._source, self._position)
        if action is None:
            raise GoTemplateError("an action is not closed")
        self._position = action.end()
        trims_before, content, trims_after = action.groups()
        self._trims_next_text = bool(trims_after)
        words = [] if content.startswith("/*") else _WORD.findall(content)
        return text.rstrip(_SPACE) if trims_before else text, deque(words)

    def _block(self, words: deque[str]) -> Block:
        keyword = words.popleft()
        pipeline = self._whole_pipeline(words)
        body, ending = self.nodes()
        otherwise: list[Node] = []
        if ending and ending[0] == "else":
            ending.popleft()
            if ending:
                # `else if` shares the `end` of the first `if`.
                return Block(keyword, pipeline, body, [self._block(ending)])
            otherwise, ending = self.nodes()
        if list(ending) != ["end"]:
            raise GoTemplateError(f"{keyword!r} has no end")
        return Block(keyword, pipeline, body, otherwise)

    def _whole_pipeline(self, words: deque[str]) -> Pipeline:
        variables = []
        declares = ":=" in words
        if declares or "=" in words:
            while (word := words.popleft()) not in (":=", "="):
                if word != ",":
                    variables.append(word)
        stages = self._stages(words)
        if words:
            raise GoTemplateError(f"{words[0]!r} is out of place")
        return Pipeline(stages, tuple(variables), declares)

    def _stages(self, words: deque[str]) -> tuple[Operand, ...]:
        stages = [self._command(words)]
        while words and words[0] == "|":
            words.popleft()
            stages.append(self._command(words))
        return tuple(stages)

    def _command(self, words: deque[str]) -> Operand:
        operands = []
        while words and words[0] != "|" and not words[0].startswith(")"):
            operands.append(self._operand(words))
        if not operands:
            raise GoTemplateError("a value is missing")
        first, *arguments = operands
        if isinstance(first, Call):
            return Call(first.function, tuple(arguments))
        if arguments:
            raise GoTemplateError("only a function takes arguments")
        return first

    def _operand(self, words: deque[str]) -> Operand:
        word = words.popleft()
        if word == "(":
            inner = Pipeline(self._stages(words))
            if not words:
                raise GoTemplateError("a parenthesis is not closed")
            return Fields(inner, _field_names(words.popleft()))
        if word.startswith((".", "$")):
            return Fields(word.partition(".")[0], _field_names(word))
        if word.startswith("`"):
            return Constant(word[1:-1])
        if word.startswith('"') or _NUMBER.fullmatch(word):
            return Constant(_literal(word))
        if word in _CONSTANTS:
            return Constant(_CONSTANTS[word])
        if word in self._functions:
            return Call(word)
        raise GoTemplateError(f"{word!r} is not a function that we know")


def _field_names(word: str) -> tuple[str, ...]:
    return tuple(name for name in word.split(".")[1:] if name)


def _literal(word: str) -> Any:
    """Read a number or a quoted string, whose escapes are Python's too."""
    try:
        return ast.literal_eval(word)
    except (SyntaxError, ValueError):
        raise GoTemplateError(f"{word!r} is not a valid constant") from None
