"""One whole gateway inside a Ray actor."""

from __future__ import annotations

import asyncio
import gc

from starlette.applications import Starlette

from backends.local.backend import LocalBackend
from gateway.config.schema import Config
from gateway.server.app import create_app
from gateway.server.logs import configure_logging
from gateway.serving.service import Service


class Replica:
    """Ray awaits the constructor and the destructor, on the loop that serves requests."""

    _service: Service | None = None

    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        configure_logging(config.server.log_format)
        self._service = Service(config)
        await self._service.catalog.load()
        gc.freeze()

    def __serve_build_asgi_app__(self) -> Starlette:
        assert self._service
        return create_app(self._service)

    async def check_health(self) -> None:
        """Raising makes Ray replace the replica, which cures only what runs inside it."""
        for slot in self._service.catalog.slots if self._service else ():
            if isinstance(slot.backend, LocalBackend) and slot.loaded and slot.problem:
                raise RuntimeError(f"{slot.name} cannot serve: {slot.problem}")

    async def __del__(self) -> None:
        service, self._service = self._service, None
        if service:
            # Ray has waited for open requests; what is left has no reader, and can get none.
            (at_once := asyncio.Event()).set()
            await service.drain(at_once)
            await service.close()
