"""From a request to its body, with its memory accounted for and its parsing off the event loop."""

from __future__ import annotations

from typing import Any

from starlette.requests import Request

from gateway.http.body import read_body
from gateway.http.documents import count_values, measure_text, parse_object
from gateway.http.fields import M, WireModel
from gateway.serving.call import Call
from gateway.serving.memory import BODY_BYTE, JSON_VALUE
from gateway.serving.service import Service

_BYTES_PER_TOKEN = 4


async def read_bytes(request: Request) -> bytes:
    service, call = Service.of(request), Call.of(request.scope)
    hold = service.allowance_of(call).hold
    body = await read_body(request, service.limits, lambda size: hold(size * BODY_BYTE))
    call.body_bytes = len(body)
    return body


async def read_document(request: Request, kind: type[WireModel]) -> dict[str, Any]:
    body = await read_bytes(request)
    return await parse_document(Service.of(request), Call.of(request.scope), body, kind)


async def parse_document(
    service: Service, call: Call, body: bytes, kind: type[WireModel]
) -> dict[str, Any]:
    allowance, limits, call.body_bytes = service.allowance_of(call), service.limits, len(body)

    def work() -> dict[str, Any]:
        allowance.hold((values := count_values(body, limits)) * JSON_VALUE)
        document = kind.respelled(parse_object(body, limits))
        text_bytes = measure_text(document, kind.media_in(document), limits, kind.text_limit)
        # A prompt of token ids has a value for each.
        call.estimated_tokens = max(text_bytes // _BYTES_PER_TOKEN, values)
        return document

    return await service.work(call, work)


async def read_fields(request: Request, kind: type[M]) -> M:
    service, call = Service.of(request), Call.of(request.scope)
    document = await read_document(request, kind)
    return await service.work(call, lambda: service.parse(kind, document, call))
