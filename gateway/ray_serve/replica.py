"""One whole gateway inside a Ray actor."""

from __future__ import annotations

import asyncio

from starlette.applications import Starlette

from backends.local.backend import LocalBackend
from gateway.config.schema import Config
from gateway.server.gateway import Gateway
from gateway.server.logs import configure_logging


class Replica:
    """Ray awaits the constructor and the destructor, on the loop that serves requests."""

    _gateway: Gateway | None = None

    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        configure_logging(config.server.log_format)
        self._gateway = Gateway(config)
        await self._gateway.load()

    def __serve_build_asgi_app__(self) -> Starlette:
        assert self._gateway
        return self._gateway.app

    async def check_health(self) -> None:
        """Raising makes Ray replace the replica, which cures only what runs inside it."""
        for slot in self._gateway.service.catalog.slots if self._gateway else ():
            if isinstance(slot.backend, LocalBackend) and slot.loaded and slot.problem:
                raise RuntimeError(f"{slot.name} cannot serve: {slot.problem}")

    async def __del__(self) -> None:
        gateway, self._gateway = self._gateway, None
        if gateway:
            # Ray has waited for open requests; what is left has no reader, and can get none.
            (at_once := asyncio.Event()).set()
            await gateway.drain(at_once)
            await gateway.close()
