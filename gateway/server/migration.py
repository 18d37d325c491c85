"""Moves stored responses out of a stream store, where version 0.1.0 kept them."""

from __future__ import annotations

import orjson

from gateway.http.framing import NamedEvents
from gateway.serving.response_rows import Turn
from gateway.serving.response_store import ResponseStore
from gateway.streams.registry import StreamRegistry


def move_responses(streams: StreamRegistry, responses: ResponseStore) -> None:
    """Move each response, which is a stream of one event with a slash before its id."""
    for stream in list(streams.streams.values()):
        if stream.id.startswith("/") and stream.events:
            items = orjson.loads(stream.origin.body)["input"]
            response = NamedEvents().payload(stream.events[0])["response"]
            turn = Turn(orjson.dumps(items), orjson.dumps(response))
            if responses.add(stream.client_id, stream.id.removeprefix("/"), None, turn):
                streams.remove(stream)
