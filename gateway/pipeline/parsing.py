"""Turns the JSON of a body into a parsed request."""

from __future__ import annotations

from dataclasses import replace

from gateway.dialects.dialect import Endpoint, parse_context
from gateway.dialects.parsing import ParsedRequest
from gateway.http.documents import Json
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service


async def parse_request(
    service: Service, state: RequestState, endpoint: Endpoint, document: Json
) -> ParsedRequest:
    """Inline any stored turns that the body refers to, validate it, and parse it."""
    state.field_names = endpoint.field_names
    history = endpoint.history(service, state) if endpoint.history else None
    if history:
        document = await history.recall(document)

    def parse() -> ParsedRequest:
        body = service.validate(state, endpoint.body, document)
        return endpoint.parse(body, parse_context(service, state))

    return replace(await service.run_sized(state, parse), history=history)
