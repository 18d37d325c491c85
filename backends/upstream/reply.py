"""One reply of an upstream, with the identity of the model that makes it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable
from dataclasses import replace

from backends.contract.backend import BackendInfo
from backends.contract.errors import BadGatewayError
from backends.contract.output import Delta
from backends.upstream.listing import ListedModel


class UpstreamReply(AsyncIterator[Delta]):
    """An upstream may be reloaded while it answers, so a later probe says nothing of this reply."""

    deltas: AsyncIterator[Delta]

    def __init__(self, listed: ListedModel) -> None:
        self._listed = listed
        self._has_header = False

    def note_identity(self, identity: str | None) -> None:
        """Take the identity from a response's header. Many inputs to embed take several."""
        if self._has_header and identity != self._listed.identity:
            raise BadGatewayError("the upstream's model changed in the middle of the request")
        self._has_header = True
        self._listed = replace(self._listed, identity=identity)

    def info(self) -> BackendInfo:
        return self._listed.info

    def __anext__(self) -> Awaitable[Delta]:
        return anext(self.deltas)
