"""The routes of the Responses API. Its keys and errors are those of OpenAI's other routes."""

from __future__ import annotations

from dataclasses import replace

from gateway.dialects.openai.dialect import DIALECT as OPENAI
from gateway.dialects.responses.body import FIELD_NAMES, ResponsesBody
from gateway.dialects.responses.counting import count_input_tokens
from gateway.dialects.responses.history import (
    FRAMING,
    PATH,
    RecallingEndpoint,
    delete_response,
    get_response,
)
from gateway.dialects.responses.reply import ResponseReply
from gateway.http.described import DescribedRoute, Operation

_CREATE = Operation(
    "Responses",
    "OpenAI's response, or with `stream` its events.",
    body=ResponsesBody,
    example={"input": "What is a tide mill?", "max_output_tokens": 32},
    summary="Answer a conversation.",
)
_COUNT = Operation(
    "Responses", "`input_tokens`.", body=ResponsesBody, example={"input": "What is a tide mill?"}
)
_STORED = f"{PATH}/{{response_id}}"

DIALECT = replace(
    OPENAI,
    endpoints=[
        RecallingEndpoint(PATH, "responses", _CREATE, ResponseReply, field_names=FIELD_NAMES)
    ],
    routes=[
        DescribedRoute(f"{PATH}/input_tokens", count_input_tokens, _COUNT),
        DescribedRoute(_STORED, get_response, Operation("Responses", "OpenAI's response.")),
        DescribedRoute(_STORED, delete_response, Operation("Responses"), method="DELETE"),
    ],
    framing=FRAMING,
)
