"""Takes over changed keys and models while the server runs.

Keys have a task of their own, so that a backend that fails or takes minutes to load cannot keep a
removed key alive.
"""

from __future__ import annotations

import asyncio
import logging
from dataclasses import fields
from typing import NoReturn

from backends.contract.errors import StartupError, one_line
from backends.weights.store import store_state
from gateway.config.loading import ConfigSource
from gateway.config.schema import Config
from gateway.server.gateway import Gateway
from gateway.serving.loader import on_a_daemon

log = logging.getLogger("tidemill.config")

_STORE_SECONDS = 2.0
_OF_KEYS = ("api_key", "api_key_file")


async def reload_keys_when(
    asked: asyncio.Event, gateway: Gateway, source: ConfigSource, done: asyncio.Event
) -> NoReturn:
    """Take over the keys whenever `asked` is set, and then set `done`."""
    while True:
        await asked.wait()
        asked.clear()
        try:
            keys = await on_a_daemon(source.read_keys)
            if gateway.service.config.keys and not keys:
                raise StartupError("it has no keys, and only a restart may open the server to all")
        except Exception as error:
            _log_failure("The config is not reloaded, and nothing has changed", error)
            continue
        gateway.replace_keys(keys)
        log.info("Keys in effect: %d", len(keys))
        done.set()


async def reload_backends_when(
    asked: asyncio.Event, gateway: Gateway, source: ConfigSource
) -> NoReturn:
    while True:
        await asked.wait()
        asked.clear()
        try:
            config = await on_a_daemon(source.read)
            await gateway.service.replace_backends(config.backends)
        except Exception as error:
            _log_failure("The backends are not reloaded, and the old ones go on", error)
            continue
        running = gateway.service.config
        log.info("Reloaded: %d backends, %d keys", len(running.backends), len(running.keys))
        if waiting := _needing_restart(running, config):
            log.warning("These changes need a restart: %s", ", ".join(waiting))


async def watch_store(changed: asyncio.Event, since: object) -> NoReturn:
    while True:
        if (state := await on_a_daemon(store_state)) != since:
            since = state
            changed.set()
        await asyncio.sleep(_STORE_SECONDS)


def _log_failure(outcome: str, error: Exception) -> None:
    is_expected = isinstance(error, StartupError)
    log.error("%s: %s", outcome, one_line(error), exc_info=None if is_expected else error)


def _needing_restart(running: Config, wanted: Config) -> list[str]:
    return [
        each.name
        for old, new in ((running.server, wanted.server), (running.limits, wanted.limits))
        for each in fields(old)
        if getattr(old, each.name) != getattr(new, each.name) and each.name not in _OF_KEYS
    ]
