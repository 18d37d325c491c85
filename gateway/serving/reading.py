"""Reads a request's body, with its memory counted and its parsing off the event loop."""

from __future__ import annotations

from functools import partial

from starlette.requests import Request

from backends.contract.errors import RequestError
from gateway.http.attachments import find_attachments
from gateway.http.body import ANY_BODY, SizeLimit, body_chunks, read_body
from gateway.http.documents import Json, count_values, measure_text, parse_object
from gateway.http.fields import M, WireModel
from gateway.http.forms import FORM, is_form, parse_form
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

_BYTES_PER_TOKEN = 4


async def read_bytes(request: Request) -> bytes:
    """Read the body as it is."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    body = await read_body(request, service.limits, service.allowance_of(state).hold_body)
    state.body_bytes = len(body)
    return body


async def read_form(request: Request, size_limit: SizeLimit = ANY_BODY) -> Json:
    """Read the body as a multipart form. Its fields are not validated yet."""
    if not is_form(request.headers):
        raise RequestError(f"the body must be {FORM}, as from curl's -F file=@PATH")
    service = Service.of(request)
    state = RequestState.of(request.scope)
    hold = partial(count_as_body, service, state)
    async with body_chunks(request, service.limits, hold, size_limit) as chunks:
        return await parse_form(request.headers, chunks)


async def read_document(request: Request, body_type: type[WireModel]) -> Json:
    """Read the body as a JSON object within the limits. Its fields are not validated yet."""
    body = await read_bytes(request)
    return await load_document(Service.of(request), RequestState.of(request.scope), body, body_type)


async def read_fields(request: Request, body_type: type[M]) -> M:
    """Read and validate the body."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    document = await read_document(request, body_type)
    return await service.run_sized(state, lambda: service.validate(state, body_type, document))


def count_as_body(service: Service, state: RequestState, size: int) -> None:
    """Count bytes that a request has brought in from a store as if it had sent them."""
    state.body_bytes += size
    service.allowance_of(state).hold_body(size)


async def load_document(
    service: Service, state: RequestState, body: bytes, body_type: type[WireModel]
) -> Json:
    """Parse the bytes of a body, and check the limits on its values and its text."""
    state.body_bytes = len(body)
    allowance = service.allowance_of(state)
    limits = service.limits

    def load() -> Json:
        values = count_values(body, limits)
        allowance.hold_json_values(values)
        document = body_type.respelled(parse_object(body, limits))
        attachments = find_attachments(document, body_type.attachments)
        text_bytes = measure_text(document, attachments, limits, body_type.text_limit)
        # A prompt of token ids has a value for each.
        state.estimated_tokens = max(text_bytes // _BYTES_PER_TOKEN, values)
        return document

    return await service.run_sized(state, load)
