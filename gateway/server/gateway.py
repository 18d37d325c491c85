"""The one holder of a server's resources, on a socket of our own and on Ray alike."""

from __future__ import annotations

import asyncio
import contextlib
import gc

from backends.ocr.recogniser import Recogniser
from backends.runtime.ledger import LEDGER
from backends.runtime.options import LocalOptions
from gateway.batches.service import open_batches
from gateway.config.schema import Config, KeyOptions
from gateway.dialects.dialect import Dialects
from gateway.dialects.served import served_dialects
from gateway.server.app import create_app
from gateway.server.migration import move_responses
from gateway.serving.service import Service
from gateway.streams.metrics import StreamMetrics
from gateway.streams.registry import StreamRegistry


class Gateway:
    """A whole server but for its socket.

    Make it on the loop that serves `app`. Its life is `load`, `drain`, then `close`.
    """

    def __init__(self, config: Config) -> None:
        recogniser = _recogniser(config)
        LEDGER.limit = config.server.memory_limit_bytes
        streams = StreamRegistry(config.server, is_shared=len(config.keys) > 1)
        service = Service(config)
        self._streams = streams
        self.service = service
        move_responses(streams, service.responses)
        service.responses.on_delete = streams.erase_reply
        service.metrics.registry.register(StreamMetrics(streams))
        self.dialects = Dialects(served_dialects())
        self.app = create_app(service, streams, recogniser, self.dialects)
        self._batches = open_batches(self.app, service)
        self.app.state.batches = self._batches
        self._resources = contextlib.AsyncExitStack()
        for close in (
            service.responses.close,
            service.catalog.close,
            recogniser.close,
            streams.close,
        ):
            self._resources.push_async_callback(close)
        if self._batches:
            self._resources.push_async_callback(self._batches.close)

    async def load(self) -> None:
        self.service.responses.start()
        await self.service.catalog.load()
        if self._batches:
            self._batches.runner.start()
        # A full collection over everything imported would pause all streams for 0.2 s.
        gc.freeze()

    def replace_keys(self, keys: tuple[KeyOptions, ...]) -> None:
        self.service.replace_keys(keys)
        self._streams.is_shared = len(keys) > 1

    async def drain(self, hurry: asyncio.Event) -> None:
        # Before the wait for the batches, so that no request slips in meanwhile.
        self.service.draining = True
        if self._batches:
            await self._batches.runner.stop()
        await self.service.drain(hurry)

    async def close(self) -> None:
        gc.unfreeze()
        await self._resources.aclose()


def _recogniser(config: Config) -> Recogniser:
    """Make the OCR process, with the media settings of the first local backend, if there is one."""
    given = (backend.options for backend in config.backends)
    local = [options for options in given if isinstance(options, LocalOptions)]
    options = local[0] if local else LocalOptions("")
    return Recogniser(options.media, options.allowed_local_media_path)
