"""Stored responses, and requests that refer to them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response

from backends.contract.errors import NotFoundError, RequestError
from gateway.dialects.conversation import objects_under
from gateway.dialects.dialect import Endpoint
from gateway.dialects.reply import Json, Reply
from gateway.dialects.responses.body import ResponsesBody
from gateway.http.body import BodyTooLargeError
from gateway.http.fields import unsupported
from gateway.http.framing import NamedEvents
from gateway.http.responses import JsonResponse
from gateway.serving.archive import Record
from gateway.serving.call import Call
from gateway.serving.memory import BODY_BYTE
from gateway.serving.reading import parse_document
from gateway.serving.service import Service

PATH, FRAMING, RESPONSE_PREFIX = "/v1/responses", NamedEvents(), "resp_"


def item_id(kind: str, response_id: str, index: int) -> str:
    """It names its response, so that a reference to it needs no index of items."""
    return f"{kind}_{response_id.removeprefix(RESPONSE_PREFIX)}_{index}"


def _response_of_item(item: str) -> str:
    return RESPONSE_PREFIX + item.partition("_")[2].rpartition("_")[0]


def record_of(items: list[Json], response: Json) -> Record:
    """With all input so far, so that a conversation outlives its earlier responses."""
    event = {"type": f"response.{response['status']}", "response": response}
    return Record(PATH, orjson.dumps({"input": items}), FRAMING.event(event))


def _response_in(record: Record) -> Json:
    response: Json = FRAMING.payload(record.result)["response"]
    return response


def _find(service: Service, call: Call, name: str, param: str | None = None) -> Record:
    if record := service.archive.find(call.owner, name):
        return record
    message = f"no stored response has the id {name!r:.80}; it may have expired"
    # Always 404, on which a proxy asks the next replica.
    raise NotFoundError(message, param=param, code=f"{'previous_' * bool(param)}response_not_found")


def _reference(item: Any) -> str | None:
    if not isinstance(item, dict) or not isinstance(name := item.get("id"), str):
        return None
    is_bare = item.get("type") is None and "role" not in item
    return name if is_bare or item.get("type") == "item_reference" else None


class _Recall:
    """Puts stored items in the place of the references to them."""

    def __init__(self, document: Json, service: Service, call: Call) -> None:
        self._document, self._service, self._call = document, service, call
        previous = document.get("previous_response_id")
        self._previous = (
            _find(service, call, previous, "previous_response_id")
            if isinstance(previous, str)
            else None
        )
        references = filter(None, map(_reference, objects_under(document, "input")))
        names = set(map(_response_of_item, references))
        self._referred = [_find(service, call, name, "input") for name in names]
        earlier = [self._previous.request, self._previous.result] if self._previous else []
        self.size = sum(map(len, earlier)) + sum(len(each.result) for each in self._referred)

    def body(self) -> bytes:
        written, room = [], self._service.limits.body_bytes
        for item in self._items():
            written.append(orjson.Fragment(text := orjson.dumps(item)))
            if (room := room - len(text)) < 0:
                limit = self._service.limits.body_bytes
                message = f"the conversation exceeds the limit of {limit} bytes (limits.body_bytes)"
                raise BodyTooLargeError(message)
        return orjson.dumps(self._document | {"input": written})

    def _items(self) -> Iterator[Any]:
        if self._previous:
            yield from orjson.loads(self._previous.request)["input"]
            yield from map(_without_scores, _response_in(self._previous)["output"])
        outputs = (item for each in self._referred for item in _response_in(each)["output"])
        known = {item["id"]: _without_scores(item) for item in outputs}
        if isinstance(given := self._document.get("input"), str):
            yield {"role": "user", "content": given}
        elif not isinstance(given, list | None):
            raise RequestError("input must be text or a list of items", param="input")
        for item in given if isinstance(given, list) else ():
            if (name := _reference(item)) and name not in known:
                raise RequestError(f"no stored item has the id {name!r:.80}", param="input")
            yield known[name] if name else item


def _without_scores(item: Json) -> Json:
    for part in objects_under(item, "content"):
        part.pop("logprobs", None)
    return item


async def with_stored_items(document: Json, call: Call, service: Service) -> Json:
    """The request, with the stored items that it refers to written out."""
    recall = await service.work(call, lambda: _Recall(document, service, call))
    if not recall.size:
        return document
    # From here on it counts as a request that was sent whole.
    call.body_bytes += recall.size
    service.allowance_of(call).hold(recall.size * BODY_BYTE)
    whole = await service.work(call, recall.body)
    return await parse_document(service, call, whole, ResponsesBody)


@dataclass(frozen=True)
class RecallingEndpoint(Endpoint):
    async def read(self, document: Json, call: Call, service: Service) -> Reply:
        whole = await with_stored_items(document, call, service)
        return await super().read(whole, call, service)


async def get_response(request: Request) -> Response:
    """A stored response."""
    service, call = Service.of(request), Call.of(request.scope)
    if request.query_params.get("stream", "false").lower() != "false":
        raise unsupported("stream", " for a stored response")
    record = _find(service, call, request.path_params["response_id"])
    call.body_bytes = len(record.result)
    return await service.work(call, lambda: JsonResponse(_response_in(record)))


async def delete_response(request: Request) -> Response:
    """Forget a stored response."""
    service, call = Service.of(request), Call.of(request.scope)
    _find(service, call, name := request.path_params["response_id"])
    service.archive.drop(call.owner, name)
    return JsonResponse({"id": name, "object": "response", "deleted": True})
