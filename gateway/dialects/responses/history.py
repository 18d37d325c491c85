"""Recalls the stored responses that a request refers to, and stores the new one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import orjson

from backends.contract.errors import NotFoundError, RequestError
from gateway.dialects.encoder import Encoder
from gateway.dialects.responses.body import ResponsesBody
from gateway.dialects.responses.encoder import ResponseEncoder
from gateway.dialects.responses.ids import response_id_of
from gateway.http.body import BodyTooLargeError
from gateway.http.documents import Json
from gateway.serving.reading import count_as_body, load_document
from gateway.serving.request_state import RequestState
from gateway.serving.response_rows import ParentGoneError, Turn
from gateway.serving.service import Service


def not_found(response_id: str, param: str | None = None) -> NotFoundError:
    """Return the error for an unknown id. It is always 404, on which a proxy asks elsewhere."""
    message = f"no stored response has the id {response_id!r:.80}; it may have expired"
    code = "previous_response_not_found" if param else "response_not_found"
    return NotFoundError(message, param=param, code=code)


class ResponseHistory:
    """The stored responses, as one request reads and extends them."""

    def __init__(self, service: Service, state: RequestState) -> None:
        self._service = service
        self._state = state
        # How many input items come from `previous_response_id`, and so are stored already.
        self._inherited = 0

    async def recall(self, document: Json) -> Json:
        """Return the body with the earlier turns and the items that it refers to in its `input`."""
        service = self._service
        earlier = await self._earlier_turns(document)
        referenced = await self._referenced_turns(document)
        if not earlier and not referenced:
            return document

        def write_out() -> bytes:
            inherited = [item for turn in earlier for item in _input_and_output(turn)]
            self._inherited = len(inherited)
            items = chain(inherited, _own_items(document, referenced))
            return _with_input(document, items, service.limits.body_bytes)

        # It is loaded again, so that all limits hold as if it had been sent whole.
        body = await service.run_sized(self._state, write_out)
        return await load_document(service, self._state, body, ResponsesBody)

    async def save(self, encoder: Encoder) -> Json:
        assert isinstance(encoder, ResponseEncoder)
        if not encoder.is_stored:
            return {}
        try:
            is_stored = await self._store(encoder, encoder.body.previous_response_id)
        except ParentGoneError:
            is_stored = await self._store(encoder, parent=None)
        if not is_stored:
            encoder.mark_not_stored()
        return {"store": is_stored}

    async def _earlier_turns(self, document: Json) -> list[Turn]:
        previous_id = document.get("previous_response_id")
        if not isinstance(previous_id, str):
            return []
        turns = await self._service.responses.conversation(self._state, previous_id)
        if not turns:
            raise not_found(previous_id, "previous_response_id")
        count_as_body(self._service, self._state, sum(turn.size for turn in turns))
        return turns

    async def _referenced_turns(self, document: Json) -> list[Turn]:
        turns = []
        for response_id in await self._service.run_sized(
            self._state, lambda: _referenced_ids(document)
        ):
            turn = await self._service.responses.find(self._state, response_id)
            if turn is None:
                raise not_found(response_id, "input")
            count_as_body(self._service, self._state, turn.size)
            turns.append(turn)
        return turns

    async def _store(self, encoder: ResponseEncoder, parent: str | None) -> bool:
        """Store the response with the input that its parent does not have."""

        def make_turn() -> Turn:
            own_items = encoder.body.items[self._inherited :] if parent else encoder.body.items
            dumped = [item.model_dump(exclude_none=True) for item in own_items]
            return Turn(orjson.dumps(dumped), orjson.dumps(encoder.snapshot()))

        turn = await self._service.run_sized(self._state, make_turn)
        return await self._service.responses.keep(self._state, encoder.id, parent, turn)


def _reference(item: Any) -> str | None:
    """Return the id that an input item refers to, if it is only a reference."""
    if not isinstance(item, dict) or not isinstance(item.get("id"), str):
        return None
    is_bare_id = item.get("type") is None and "role" not in item
    if is_bare_id or item.get("type") == "item_reference":
        return str(item["id"])
    return None


def _referenced_ids(document: Json) -> set[str]:
    """Return the ids of the responses whose items the body's `input` refers to."""
    items = document.get("input")
    if not isinstance(items, list):
        return set()
    references = filter(None, map(_reference, items))
    return set(map(response_id_of, references))


def _output(turn: Turn) -> list[Json]:
    """Return a stored response's output items, without their logprobs."""
    items: list[Json] = orjson.loads(turn.response)["output"]
    for item in items:
        for part in item.get("content") or ():
            part.pop("logprobs", None)
    return items


def _input_and_output(turn: Turn) -> list[Json]:
    return [*orjson.loads(turn.input), *_output(turn)]


def _own_items(document: Json, referenced: list[Turn]) -> Iterator[Any]:
    """Yield the body's input items, with each reference replaced by its item."""
    given = document.get("input")
    if isinstance(given, str):
        yield {"role": "user", "content": given}
        return
    if not isinstance(given, list | None):
        raise RequestError("input must be text or a list of items", param="input")
    stored = {item["id"]: item for turn in referenced for item in _output(turn)}
    for item in given or ():
        reference = _reference(item)
        if not reference:
            yield item
        elif reference in stored:
            yield stored[reference]
        else:
            raise RequestError(f"no stored item has the id {reference!r:.80}", param="input")


def _with_input(document: Json, items: Iterable[Any], limit: int) -> bytes:
    """Serialise the body with these input items, stopping once they pass `limit` bytes."""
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
