"""Takes over changed keys and models while the server runs.

Keys have a task of their own, so that a backend that fails or takes minutes to load cannot keep a
removed key alive.
"""

from __future__ import annotations

import asyncio
import logging
from dataclasses import fields
from functools import partial
from typing import NoReturn

from backends.contract.errors import StartupError, one_line
from backends.weights.store import store_state
from gateway.config.loading import ConfigSource, read_key_file
from gateway.config.schema import Config, KeyOptions
from gateway.server.gateway import Gateway
from gateway.serving.loader import run_on_daemon_thread

log = logging.getLogger("tidemill.config")

_STORE_SECONDS = 2.0
_KEY_SETTINGS = ("api_key", "api_key_file")


async def reload_keys_when(
    asked: asyncio.Event, gateway: Gateway, source: ConfigSource, done: asyncio.Event
) -> NoReturn:
    """Take over the keys whenever `asked` is set, and then set `done`."""
    key_file = gateway.service.config.server.api_key_file
    in_file = await _keys_in(key_file)
    while True:
        await asked.wait()
        asked.clear()
        was_in_file = in_file
        in_file = await _keys_in(key_file) or was_in_file
        try:
            keys = await run_on_daemon_thread(source.read_keys)
            if gateway.service.config.keys and not keys:
                raise StartupError("it has no keys, and only a restart may open the server to all")
        except Exception as error:
            if in_file == was_in_file:
                _log_failure("The config is not reloaded, and nothing has changed", error)
            else:
                gateway.replace_keys(_changed(gateway.service.config.keys, was_in_file, in_file))
                _log_failure("The config is not reloaded, but the key file is", error)
            continue
        gateway.replace_keys(keys)
        log.info("Keys in effect: %d", len(keys))
        done.set()


async def _keys_in(key_file: str | None) -> set[str]:
    """Return the API keys in the key file, or none if there is none that can be read."""
    if key_file is None:
        return set()
    try:
        return set(await run_on_daemon_thread(partial(read_key_file, key_file)))
    except StartupError:
        return set()


def _changed(
    keys: tuple[KeyOptions, ...], was_in_file: set[str], in_file: set[str]
) -> tuple[KeyOptions, ...]:
    """Apply a change of the key file to the keys in effect."""
    removed = was_in_file - in_file
    added = in_file - {options.key for options in keys}
    kept = [options for options in keys if options.key not in removed]
    return (*kept, *(KeyOptions(key) for key in sorted(added)))


async def reload_backends_when(
    asked: asyncio.Event, gateway: Gateway, source: ConfigSource
) -> NoReturn:
    """Take over the backends whenever `asked` is set."""
    while True:
        await asked.wait()
        asked.clear()
        try:
            config = await run_on_daemon_thread(source.read)
            await gateway.service.replace_backends(config)
        except Exception as error:
            _log_failure("The backends are not reloaded, and the old ones go on", error)
            continue
        running = gateway.service.config
        log.info("Reloaded: %d backends, %d keys", len(running.backends), len(running.keys))
        if waiting := _needing_restart(running, config):
            log.warning("These changes need a restart: %s", ", ".join(waiting))


async def watch_store(changed: asyncio.Event, since: object) -> NoReturn:
    """Set `changed` whenever the store of models changes."""
    while True:
        state = await run_on_daemon_thread(store_state)
        if state != since:
            since = state
            changed.set()
        await asyncio.sleep(_STORE_SECONDS)


def _log_failure(outcome: str, error: Exception) -> None:
    is_expected = isinstance(error, StartupError)
    log.error("%s: %s", outcome, one_line(error), exc_info=None if is_expected else error)


def _needing_restart(running: Config, wanted: Config) -> list[str]:
    """Name the changed settings that a reload does not take over."""
    names = []
    for old, new in ((running.server, wanted.server), (running.limits, wanted.limits)):
        for setting in fields(old):
            is_changed = getattr(old, setting.name) != getattr(new, setting.name)
            if is_changed and setting.name not in _KEY_SETTINGS:
                names.append(setting.name)
    return names
