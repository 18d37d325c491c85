"""The routes of the Responses API. Its keys and errors are those of OpenAI's other routes."""

from __future__ import annotations

from dataclasses import replace

from backends.contract.errors import RequestError
from gateway.dialects.dialect import Endpoint
from gateway.dialects.openai.dialect import DIALECT as OPENAI
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.responses.body import FIELD_NAMES, ResponsesBody
from gateway.dialects.responses.encoder import ResponseEncoder
from gateway.dialects.responses.history import ResponseHistory
from gateway.dialects.responses.routes import count_input_tokens, delete_response, get_response
from gateway.http.described import DescribedRoute, Operation
from gateway.http.documents import Json
from gateway.http.framing import NamedEvents
from gateway.serving.job import Job

PATH = "/v1/responses"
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


def parse_response(body: ResponsesBody, context: ParseContext) -> ParsedRequest:
    toolbox = body.toolbox(context)
    request = body.to_request(toolbox, context)
    encoder = ResponseEncoder(body, request.sampling, toolbox, context)
    return ParsedRequest(Job(body.model, [request]), encoder, body.stream)


def _stream_error(error: RequestError, number: int) -> Json:
    """Return the event for an error where no response is at hand to fail."""
    fields = {"code": error.code, "message": str(error), "param": error.param}
    # OpenAI's clients raise on the key `error`.
    return {"type": "error", "sequence_number": number, **fields, **OPENAI.errors.render(error)}


_RESPONDING = Endpoint(
    PATH,
    "responses",
    _CREATE,
    parse_response,
    repeats_output=True,
    field_names=FIELD_NAMES,
    history=ResponseHistory,
)
DIALECT = replace(
    OPENAI,
    endpoints=[_RESPONDING, _RESPONDING.also_at("/responses")],
    routes=[
        DescribedRoute(f"{PATH}/input_tokens", count_input_tokens, _COUNT),
        DescribedRoute(_STORED, get_response, Operation("Responses", "OpenAI's response.")),
        DescribedRoute(_STORED, delete_response, Operation("Responses"), method="DELETE"),
    ],
    framing=NamedEvents(),
    stream_error=_stream_error,
)
