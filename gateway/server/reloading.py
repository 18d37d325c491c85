"""Takes over changed keys and models while the server runs."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from dataclasses import fields
from typing import NoReturn

from backends.contract.errors import StartupError, one_line
from backends.weights.store import store_state
from gateway.config.schema import Config
from gateway.server.gateway import Gateway
from gateway.serving.loader import on_a_daemon

log = logging.getLogger("tidemill.config")

_STORE_SECONDS = 2.0
_OF_KEYS = ("api_key", "api_key_file")


async def reload_when(
    asked: asyncio.Event, gateway: Gateway, read_config: Callable[[], Config]
) -> NoReturn:
    while True:
        await asked.wait()
        asked.clear()
        try:
            config, running = await on_a_daemon(read_config), gateway.service.config
            if running.keys and not config.keys:
                raise StartupError("it has no keys, and only a restart may open the server to all")
            await gateway.reload(config)
        except Exception as error:
            log.error(
                "The config is not reloaded, and nothing has changed: %s",
                one_line(error),
                exc_info=not isinstance(error, StartupError),
            )
            continue
        log.info("Reloaded: %d backends, %d keys", len(config.backends), len(config.keys))
        if waiting := _needing_restart(running, config):
            log.warning("These changes need a restart: %s", ", ".join(waiting))


async def watch_store(changed: asyncio.Event, since: object) -> NoReturn:
    while True:
        if (state := await on_a_daemon(store_state)) != since:
            since = state
            changed.set()
        await asyncio.sleep(_STORE_SECONDS)


def _needing_restart(running: Config, wanted: Config) -> list[str]:
    return [
        each.name
        for old, new in ((running.server, wanted.server), (running.limits, wanted.limits))
        for each in fields(old)
        if getattr(old, each.name) != getattr(new, each.name) and each.name not in _OF_KEYS
    ]
