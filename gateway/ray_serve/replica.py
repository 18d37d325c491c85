"""One whole gateway inside a Ray actor."""

from __future__ import annotations

import asyncio

from starlette.applications import Starlette

from backends.local.backend import LocalBackend
from gateway.config.schema import Config
from gateway.server.gateway import Gateway
from gateway.server.logs import configure_logging


class Replica:
    """The Ray actor. Ray awaits its constructor and destructor on the loop that serves."""

    _gateway: Gateway | None = None

    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        configure_logging(config.server.log_format)
        self._gateway = Gateway(config)
        await self._gateway.load()

    def __serve_build_asgi_app__(self) -> Starlette:
        assert self._gateway
        return self._gateway.app

    async def check_health(self) -> None:
        """Raise if a local model has failed, so that Ray replaces the replica."""
        if self._gateway is None:
            return
        for entry in self._gateway.service.catalog.entries:
            if isinstance(entry.backend, LocalBackend) and entry.loaded and entry.problem:
                raise RuntimeError(f"{entry.name} cannot serve: {entry.problem}")

    async def __del__(self) -> None:
        gateway = self._gateway
        self._gateway = None
        if gateway:
            # Ray has waited for open requests; what is left has no reader, and can get none.
            at_once = asyncio.Event()
            at_once.set()
            await gateway.drain(at_once)
            await gateway.close()
