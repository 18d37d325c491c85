"""Turns the JSON of a body into a parsed request."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from backends.contract.json_text import parse_json_text
from backends.contract.receipt import parse_receipts
from backends.contract.request import as_on_receipts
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
        # Every API takes this field.
        fields = {name: value for name, value in document.items() if name != "receipt"}
        body = service.validate(state, endpoint.body, fields)
        parsed = endpoint.parse(body, parse_context(service, state))
        if document.get("receipt") is None:
            return parsed
        receipts = parse_receipts(_receipt_in(document, is_form=endpoint.operation.is_form))
        requests = as_on_receipts(parsed.job.requests, receipts)
        return replace(parsed, job=replace(parsed.job, requests=requests, receipts=receipts))

    return replace(await service.run_sized(state, parse), history=history)


def _receipt_in(document: Json, *, is_form: bool) -> Any:
    """Return the field's value, which a form has as JSON text."""
    given = document["receipt"]
    if is_form and isinstance(given, str):
        with contextlib.suppress(ValueError):
            return parse_json_text(given)
    return given
