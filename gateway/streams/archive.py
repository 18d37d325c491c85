"""Keeps a dialect's records as finished streams of one event, under the streams' limits."""

from __future__ import annotations

import time

from backends.contract.errors import OverloadedError
from gateway.serving.archive import Record
from gateway.streams.registry import StreamRegistry
from gateway.streams.stream import Origin, Stream


def _key(owner: str, name: str) -> tuple[str, str]:
    """No session id has a slash, so neither can take the other's place."""
    return owner, f"/{name}"


class StreamArchive:
    def __init__(self, registry: StreamRegistry) -> None:
        self._registry = registry

    def find(self, owner: str, name: str) -> Record | None:
        stream = self._registry.streams.get(_key(owner, name))
        if stream is None or not stream.finished:
            return None
        return Record(stream.origin.route, stream.origin.body, stream.events[0])

    async def keep(self, owner: str, name: str, record: Record) -> bool:
        origin = Origin(record.route, record.request, 0, name, int(time.time()))
        try:
            await self._registry.add_finished(Stream(*_key(owner, name), origin), record.result)
        except OverloadedError:
            return False
        return True

    def drop(self, owner: str, name: str) -> None:
        if stream := self._registry.streams.get(_key(owner, name)):
            self._registry.remove(stream)
