"""Stored responses, and requests that refer to them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response

from backends.contract.errors import NotFoundError, RequestError
from gateway.dialects.conversation import objects_under
from gateway.dialects.reply import Json
from gateway.dialects.responses.body import ResponsesBody
from gateway.http.body import BodyTooLargeError
from gateway.http.fields import unsupported
from gateway.http.responses import JsonResponse
from gateway.serving.call import Call
from gateway.serving.memory import BODY_BYTE
from gateway.serving.reading import parse_document
from gateway.serving.response_rows import Turn
from gateway.serving.service import Service

RESPONSE_PREFIX = "resp_"


def item_id(kind: str, response_id: str, index: int) -> str:
    """It names its response, so that a reference to it needs no index of items."""
    return f"{kind}_{response_id.removeprefix(RESPONSE_PREFIX)}_{index}"


def _response_of_item(item: str) -> str:
    return RESPONSE_PREFIX + item.partition("_")[2].rpartition("_")[0]


def _not_found(name: str, param: str | None = None) -> NotFoundError:
    """Always 404, on which a proxy asks the next replica."""
    message = f"no stored response has the id {name!r:.80}; it may have expired"
    code = "previous_response_not_found" if param else "response_not_found"
    return NotFoundError(message, param=param, code=code)


def _reference(item: Any) -> str | None:
    if not isinstance(item, dict) or not isinstance(name := item.get("id"), str):
        return None
    is_bare = item.get("type") is None and "role" not in item
    return name if is_bare or item.get("type") == "item_reference" else None


@dataclass(frozen=True)
class Recalled:
    # The request, with the stored items that it refers to written out.
    document: Json
    # How many of its items come from `previous_response_id`.
    inherited: int = 0


async def recall(document: Json, call: Call, service: Service) -> Recalled:
    earlier: list[Turn] = []
    if isinstance(previous := document.get("previous_response_id"), str):
        earlier = await service.responses.conversation(call, previous)
        if not earlier:
            raise _not_found(previous, "previous_response_id")
        _hold(sum(turn.size for turn in earlier), call, service)
    referred = []
    for name in await service.work(call, lambda: _responses_referred_to(document)):
        if (turn := await service.responses.find(call, name)) is None:
            raise _not_found(name, "input")
        _hold(turn.size, call, service)
        referred.append(turn)
    if not earlier and not referred:
        return Recalled(document)

    def written_out() -> tuple[bytes, int]:
        inherited = [item for turn in earlier for item in _input_and_output(turn)]
        items = chain(inherited, _own_items(document, referred))
        return _body(document, items, service.limits.body_bytes), len(inherited)

    body, inherited = await service.work(call, written_out)
    return Recalled(await parse_document(service, call, body, ResponsesBody), inherited)


def _hold(size: int, call: Call, service: Service) -> None:
    """From here on the request counts as one that was sent whole."""
    call.body_bytes += size
    service.allowance_of(call).hold(size * BODY_BYTE)


def _responses_referred_to(document: Json) -> set[str]:
    references = filter(None, map(_reference, objects_under(document, "input")))
    return set(map(_response_of_item, references))


def _output(turn: Turn) -> list[Json]:
    return list(map(_without_scores, orjson.loads(turn.response)["output"]))


def _input_and_output(turn: Turn) -> list[Json]:
    return [*orjson.loads(turn.input), *_output(turn)]


def _own_items(document: Json, referred: list[Turn]) -> Iterator[Any]:
    given = document.get("input")
    if isinstance(given, str):
        yield {"role": "user", "content": given}
        return
    if not isinstance(given, list | None):
        raise RequestError("input must be text or a list of items", param="input")
    known = {item["id"]: item for turn in referred for item in _output(turn)}
    for item in given or ():
        if (name := _reference(item)) and name not in known:
            raise RequestError(f"no stored item has the id {name!r:.80}", param="input")
        yield known[name] if name else item


def _body(document: Json, items: Iterable[Any], limit: int) -> bytes:
    written = []
    size = 0
    for item in items:
        text = orjson.dumps(item)
        size += len(text)
        if size > limit:
            message = f"the conversation exceeds the limit of {limit} bytes (limits.body_bytes)"
            raise BodyTooLargeError(message)
        written.append(orjson.Fragment(text))
    return orjson.dumps(document | {"input": written})


def _without_scores(item: Json) -> Json:
    for part in objects_under(item, "content"):
        part.pop("logprobs", None)
    return item


async def get_response(request: Request) -> Response:
    """A stored response."""
    service, call = Service.of(request), Call.of(request.scope)
    if request.query_params.get("stream", "false").lower() != "false":
        raise unsupported("stream", " for a stored response")
    name = request.path_params["response_id"]
    if (turn := await service.responses.find(call, name)) is None:
        raise _not_found(name)
    return Response(turn.response, media_type="application/json")


async def delete_response(request: Request) -> Response:
    """Forget a stored response."""
    service, call = Service.of(request), Call.of(request.scope)
    name = request.path_params["response_id"]
    if not await service.responses.delete(call, name):
        raise _not_found(name)
    return JsonResponse({"id": name, "object": "response", "deleted": True})
