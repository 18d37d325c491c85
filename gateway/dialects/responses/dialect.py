"""The routes of the Responses API. Its keys and errors are those of OpenAI's other routes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from backends.contract.errors import RequestError
from gateway.dialects.dialect import Endpoint
from gateway.dialects.openai.dialect import DIALECT as OPENAI
from gateway.dialects.reply import Json, Reply
from gateway.dialects.responses.body import FIELD_NAMES, ResponsesBody
from gateway.dialects.responses.counting import count_input_tokens
from gateway.dialects.responses.history import (
    delete_response,
    get_response,
    recall,
)
from gateway.dialects.responses.reply import ResponseReply
from gateway.http.described import DescribedRoute, Operation
from gateway.http.framing import NamedEvents
from gateway.serving.call import Call
from gateway.serving.service import Service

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


@dataclass(frozen=True)
class RecallingEndpoint(Endpoint):
    async def read(self, document: Json, call: Call, service: Service) -> Reply:
        recalled = await recall(document, call, service)
        reply = await super().read(recalled.document, call, service)
        assert isinstance(reply, ResponseReply)
        reply.inherited = recalled.inherited
        if not service.responses.is_on:
            reply.say_not_stored()
        return reply


def _stream_error(error: RequestError, number: int) -> Json:
    """For where no response is at hand to fail. OpenAI's clients raise on the key `error`."""
    fields = {"code": error.code, "message": str(error), "param": error.param}
    return {"type": "error", "sequence_number": number, **fields, **OPENAI.errors.render(error)}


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
    framing=NamedEvents(),
    stream_error=_stream_error,
)
