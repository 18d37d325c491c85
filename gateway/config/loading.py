"""Merges the config file, the environment and the flags."""

from __future__ import annotations

import logging
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, fields
from typing import Any

from backends.contract.errors import StartupError
from backends.runtime.options import LocalOptions
from backends.text.files import read_text
from backends.weights.store import store_state
from gateway.config.backend_kinds import backend_class
from gateway.config.schema import (
    BackendEntry,
    Config,
    KeyOptions,
    Limits,
    ServerOptions,
    ServingOptions,
)
from gateway.config.stored_backends import stored_backends
from gateway.config.validation import build, field_names, normalise_keys, refuse_unknown

log = logging.getLogger("tidemill.config")

PREFIX = "TIDEMILL_"
_SECTIONS = ("server", "limits", "backends", "keys")
_OF_ONE_MODEL = ("model", "served_model_name", "lora_modules")


def flag_fields(*kinds: type[Any]) -> Iterator[tuple[type[Any], Field[Any]]]:
    """Yield each setting that is also a flag, with its class. By default, those of `serve`."""
    for kind in kinds or (ServerOptions, Limits, ServingOptions, LocalOptions):
        for setting in fields(kind):
            if "help" in setting.metadata:
                yield kind, setting


@dataclass(frozen=True)
class ConfigSource:
    """Where a server's settings come from. Each read sees the files as they are now."""

    flags: Mapping[str, Any]
    environment: Mapping[str, str]

    def read(self) -> Config:
        return load_config(self.flags, self.environment)

    def read_keys(self) -> tuple[KeyOptions, ...]:
        """Read the keys alone, so that a mistake in a backend's table cannot hold them up."""
        overrides = _from_environment(self.environment) | dict(self.flags)
        path = overrides.get("config")
        document = _read(path) if path else {}
        where = f"{path}: " if path else ""
        server = _section(document, "server", ServerOptions, overrides, where)
        return _keys(server, _tables(document, "keys", where))


def load_config(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Config:
    """Read the whole config. `flags` has those that were given, such as `model`."""
    overrides = _from_environment(environment) | dict(flags)
    path = overrides.pop("config", None)
    document = _read(path) if path else {}
    where = f"{path}: " if path else ""
    server = _section(document, "server", ServerOptions, overrides, where)
    keys = _keys(server, _tables(document, "keys", where))
    limits = _section(document, "limits", Limits, overrides, where)
    if not path and "model" not in overrides:
        state = store_state()
        # Every stored model is served, with these settings.
        pattern = _backend({"model": "any", "lazy": True, "download": False}, overrides, "settings")
        if server.allow_pull and pattern.options.trust_remote_code:
            raise StartupError("allow_pull with trust_remote_code would let clients run any code")
        stored = stored_backends(pattern, may_be_empty=server.allow_pull)
        return Config(server, limits, stored, keys, state)
    if server.allow_pull:
        raise StartupError("allow_pull is for a server with no model or config, which offers all")
    tables = _backend_tables(document, overrides, where)
    backends = tuple(_backend(table, overrides, label) for label, table in tables.items())
    return Config(server, limits, backends, keys)


def _section(
    document: Mapping[str, Any],
    name: str,
    kind: type[Any],
    overrides: Mapping[str, Any],
    where: str,
) -> Any:
    """Build the settings of one table. `where` starts each message."""
    label = f"{where}[{name}]" if name in document else "settings"
    table = normalise_keys(document.get(name, {}), label)
    return build(kind, table | _only(overrides, kind), label)


def _only(values: Mapping[str, Any], kind: type[Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in field_names(kind)}


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    known = {"model", "config"} | {setting.name for _, setting in flag_fields()}
    settings = {}
    for variable, value in environment.items():
        if not variable.upper().startswith(PREFIX):
            continue
        name = variable[len(PREFIX) :].lower()
        # Empty means unset, except that a key which failed to expand must not open the server.
        if not value and name != "api_key":
            continue
        # Kubernetes sets TIDEMILL_PORT=tcp://... for a Service named tidemill.
        if name in known and not value.startswith("tcp://"):
            settings[name] = value
        else:
            log.warning("Ignoring %s, which is not one of our settings", variable)
    return settings


def _read(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        document = normalise_keys(tomllib.loads(text), path)
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{path} is not valid TOML: {error}{_culprit(text, error)}") from error
    refuse_unknown(document, _SECTIONS, path)
    return document


def _culprit(text: str, error: Exception) -> str:
    """Name the character at a TOML error, which may be invisible. Its line could show a key."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    if not place:
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    rest = line[int(place[2]) - 1 :]
    name = unicodedata.name(rest[0], "") if rest else ""
    return f", at a {name.lower()}" if name else ""


def _tables(document: Mapping[str, Any], name: str, where: str) -> dict[str, dict[str, Any]]:
    """Return an array of tables, each under a label for messages, such as "backend 2"."""
    listed = document.get(name, [])
    if not isinstance(listed, list):
        raise StartupError(f"{where}write each of the {name} as [[{name}]], with two brackets")
    tables = {}
    for number, table in enumerate(listed, 1):
        label = f"{where}{name.removesuffix('s')} {number}"
        tables[label] = normalise_keys(table, label)
    return tables


def _keys(server: ServerOptions, tables: Mapping[str, dict[str, Any]]) -> tuple[KeyOptions, ...]:
    """Return the API keys of [[keys]], and then those that have no limits."""
    plain = list(server.api_key)
    if server.api_key_file is not None:
        plain += read_key_file(server.api_key_file)
    detailed = [build(KeyOptions, table, label) for label, table in tables.items()]
    detailed_keys = {options.key for options in detailed}
    if len(detailed_keys) < len(detailed):
        raise StartupError("two [[keys]] have the same key")
    unlimited = [KeyOptions(key) for key in dict.fromkeys(plain) if key not in detailed_keys]
    return (*detailed, *unlimited)


def read_key_file(path: str) -> list[str]:
    lines = [line.strip() for line in read_text(path).split("\n")]
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise StartupError(f"{path} has no keys")
    return keys


def _backend_tables(
    document: Mapping[str, Any], overrides: Mapping[str, Any], where: str
) -> dict[str, dict[str, Any]]:
    listed = _tables(document, "backends", where)
    if not listed and "model" not in overrides:
        raise StartupError("no model: name one, or give --config a file that has [[backends]]")
    for name in _OF_ONE_MODEL:
        if len(listed) > 1 and name in overrides:
            raise StartupError(f"{where}there are {len(listed)} backends, so set {name} on each")
    return listed or {"settings": {}}


def _backend(table: dict[str, Any], overrides: Mapping[str, Any], where: str) -> BackendEntry:
    table = table | _only(overrides, ServingOptions)
    serving = build(ServingOptions, _only(table, ServingOptions), where)
    kind = backend_class(serving.kind)
    if issubclass(kind.Options, LocalOptions):
        table |= _only(overrides, LocalOptions)
    refuse_unknown(table, field_names(ServingOptions) | field_names(kind.Options), where)
    options = build(kind.Options, _only(table, kind.Options), where)
    entry = BackendEntry(serving, kind, options)
    if not all(entry.names):
        raise StartupError(f"{where} needs a model or a served_model_name")
    if serving.lora_modules and not entry.is_local:
        raise StartupError(f"{where}: lora_modules are for a model that runs here")
    return entry
