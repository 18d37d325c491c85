"""Asks an upstream server's /v1/systemone, whichever API the questions came by."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from backends.contract.errors import BadGatewayError, RequestError
from backends.contract.json_text import parse_json_text
from backends.contract.output import Delta, Usage
from backends.contract.questions import Decision, Question
from backends.contract.request import Chat, GenerationRequest
from backends.contract.vectors import FLOATS
from backends.upstream.json_values import checked, field
from backends.upstream.receipts import receipt_in
from backends.upstream.requests import refuse_unknown, salt_field


def decision_request(
    request: GenerationRequest,
    decision: Decision,
    extensions: Collection[str] | None,
    *,
    is_tidemill: bool,
) -> tuple[str, dict[str, Any]]:
    """Return the path and the body."""
    questions = (question.as_json() for question in decision.questions)
    body: dict[str, Any] = {"questions": dict(zip(_names(decision), questions, strict=True))}
    body |= salt_field(request, extensions)
    if extensions is not None:
        refuse_unknown(body.keys() - {"questions", *extensions})
    if is_tidemill:
        body["date"] = request.date
    if decision.state is not None:
        body["state"] = decision.state
        if decision.images:
            body["images"] = decision.images
    elif is_tidemill:
        [chat] = request.prompts
        assert isinstance(chat, Chat)
        body["messages"] = chat.messages
    else:
        message = "the upstream server takes questions about one text, and not about messages"
        raise RequestError(message, param="messages", code="unsupported_parameter")
    return "systemone", body


def read_answers(body: bytes, decision: Decision) -> list[Delta]:
    """Return a delta for each question."""
    try:
        reply = parse_json_text(body)
        answers = field(reply, "answers", dict)
        pairs = zip(decision.questions, _names(decision), strict=True)
        vectors = [_probabilities(question, answers.get(name)) for question, name in pairs]
        tokens = field(field(reply, "usage", dict), "input_tokens", int)
    except ValueError as error:
        raise BadGatewayError("the upstream server did not answer each question") from error
    deltas = [
        Delta(index, finish_reason="stop", usage=Usage(), vector=vector)
        for index, vector in enumerate(vectors)
    ]
    # Both are for all questions together.
    deltas[0].usage = Usage(tokens)
    deltas[-1].receipt = receipt_in(reply)
    return deltas


def _names(decision: Decision) -> list[str]:
    """Return a name for each question. In OpenAI's API, they may be missing or equal."""
    names = [question.name for question in decision.questions]
    if all(names) and len(set(names)) == len(names):
        return names
    return [str(index) for index in range(len(names))]


def _probabilities(question: Question, answer: Any) -> bytes:
    if question.kind == "noul":
        true = checked(checked(answer, dict).get("noul"), float)
        values = [true, 1 - true]
    else:
        by_option = field(answer, "probabilities", dict)
        values = [checked(by_option.get(option), float) for option in question.options]
    if not all(0 <= value <= 1 for value in values):
        raise ValueError("no probabilities")
    return np.array(values, FLOATS).tobytes()
