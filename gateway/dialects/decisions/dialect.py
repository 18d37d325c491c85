"""The route for decisions. Keys and errors are as in the rest of OpenAI's API."""

from __future__ import annotations

from dataclasses import replace

from gateway.dialects.decisions.body import DecisionsBody
from gateway.dialects.decisions.encoder import DecisionsEncoder
from gateway.dialects.dialect import Endpoint
from gateway.dialects.openai.dialect import DIALECT as OPENAI
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.http.described import Operation
from gateway.serving.job import Job


def _parse(body: DecisionsBody, context: ParseContext) -> ParsedRequest:
    request = body.to_request(context)
    assert request.decision is not None
    encoder = DecisionsEncoder(body.questions, request.decision, context.progress)
    return ParsedRequest(Job(body.model, [request]), encoder)


_DECISIONS = Operation(
    "Decisions",
    "`answers`, in the order of the questions.",
    body=DecisionsBody,
    example={
        "input": "The mill has stood still since Monday.",
        "questions": [{"type": "predicate", "instructions": "Is something out of order?"}],
    },
    summary="Give probabilities for typed questions about an input.",
)
_DECIDING = Endpoint(
    "/v1/decisions",
    "decisions",
    _DECISIONS,
    _parse,
    can_stream=False,
    field_names={"messages": "input"},
)
DIALECT = replace(OPENAI, endpoints=[_DECIDING], routes=[])
