"""The grammar of an answer that a client has constrained."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from backends.chat.formats.notation import JSON
from backends.chat.grammars.lark import Rules, json_grammar
from backends.chat.grammars.relaxing import Relaxer
from backends.chat.grammars.values import ValueGrammar
from backends.chat.schemas import MALFORMED, Schema
from backends.contract.errors import RequestError, one_line
from backends.contract.request import Constraint


def text_grammar(constraint: Constraint) -> dict[str, Any]:
    """Return the grammar for a regular expression, a list of choices, or GBNF or Lark."""
    if constraint.kind == "regex":
        lark = f"start: /{regex_to_lark(constraint.value, 'dw')}/"
    elif constraint.kind == "choice":
        # One lexeme: as rules, more than 2,000 choices would pass the parser's limit.
        choices = (json.dumps(choice, ensure_ascii=False) for choice in constraint.value)
        lark = "start: CHOICE\nCHOICE: " + " | ".join(choices)
    else:
        try:
            lark = gbnf_to_lark.any_to_lark(constraint.value)
        except Exception as error:
            message = f"the grammar cannot be read: {one_line(error)[:300]}"
            raise RequestError(message, param=constraint.param) from error
    return {"name": "answer", "lark_grammar": lark}


def schema_grammar(
    schema: Schema, problem: Callable[[str], str]
) -> tuple[dict[str, Any], set[str]]:
    """Return the grammar for a JSON Schema, and the keywords that it does not enforce.

    `problem` says why llguidance refuses a grammar, or nothing.
    """
    relaxer = Relaxer(schema, problem)
    relaxer.restate()
    if not relaxer.problem():
        with contextlib.suppress(*MALFORMED):
            values = ValueGrammar(Rules(), schema, JSON, relaxer.problem, is_fixed=True)
            if start := values.value(schema):
                return values.rules.grammar("answer", start), relaxer.relaxed
    # llguidance either refuses it with the reason, or takes a schema that is beyond our rules.
    return json_grammar("answer", schema), relaxer.relaxed
