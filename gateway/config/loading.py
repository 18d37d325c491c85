"""Merges the config file, the environment and the flags."""

from __future__ import annotations

import logging
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields
from typing import Any

from backends.errors import StartupError
from backends.local.options import LocalOptions
from backends.registry import backend_class
from backends.text.files import read_text
from gateway.config.schema import BackendEntry, Config, Limits, ServerOptions, ServingOptions
from gateway.config.validation import build, field_names, normalise_keys, refuse_unknown

log = logging.getLogger("tidemill.config")

PREFIX = "TIDEMILL_"
_SECTIONS = ("server", "limits", "backends")
_OF_ONE_MODEL = ("model", "served_model_name")


def flag_fields(*kinds: type[Any]) -> Iterator[tuple[type[Any], Field[Any]]]:
    for kind in kinds or (ServerOptions, ServingOptions, LocalOptions):
        yield from ((kind, each) for each in fields(kind) if "help" in each.metadata)


def load_config(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Config:
    """`flags` holds the ones that were given, `model` and `config` among them."""
    overrides = _from_environment(environment) | dict(flags)
    path = overrides.pop("config", None)
    document = _read(path) if path else {}
    where = f"{path}: " if path else ""

    def section(name: str, kind: type[Any], extra: Mapping[str, Any]) -> Any:
        label = f"{where}[{name}]" if name in document else "settings"
        return build(kind, normalise_keys(document.get(name, {}), label) | dict(extra), label)

    tables = _backend_tables(document, overrides, where)
    return Config(
        server=section("server", ServerOptions, _only(overrides, ServerOptions)),
        limits=section("limits", Limits, {}),
        backends=tuple(_backend(table, overrides, label) for label, table in tables.items()),
    )


def _only(values: Mapping[str, Any], kind: type[Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in field_names(kind)}


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    known = {"model", "config", *(each.name for _, each in flag_fields())}
    found = {}
    for variable, value in environment.items():
        if not variable.upper().startswith(PREFIX) or not value:
            continue
        name = variable[len(PREFIX) :].lower()
        # Kubernetes sets TIDEMILL_PORT=tcp://... for a Service named tidemill.
        if name in known and not value.startswith("tcp://"):
            found[name] = value
        else:
            log.warning("Ignoring %s, which is not one of our settings", variable)
    return found


def _read(path: str) -> dict[str, Any]:
    try:
        document = normalise_keys(tomllib.loads(read_text(path)), path)
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from error
    refuse_unknown(document, _SECTIONS, path)
    return document


def _backend_tables(
    document: Mapping[str, Any], overrides: Mapping[str, Any], where: str
) -> dict[str, dict[str, Any]]:
    listed = document.get("backends", [])
    if not isinstance(listed, list):
        raise StartupError(f"{where}write each backend as [[backends]], with two brackets")
    if not listed and "model" not in overrides:
        raise StartupError("no model: name one, or give --config a file that has [[backends]]")
    if len(listed) > 1 and (clash := [name for name in _OF_ONE_MODEL if name in overrides]):
        raise StartupError(f"{where}there are {len(listed)} backends, so set {clash[0]} on each")
    labels = (f"{where}backend {number}" for number in range(1, len(listed) + 1))
    tables = {label: normalise_keys(t, label) for label, t in zip(labels, listed, strict=True)}
    return tables or {"settings": {}}


def _backend(table: dict[str, Any], overrides: Mapping[str, Any], where: str) -> BackendEntry:
    table = table | _only(overrides, ServingOptions)
    serving = build(ServingOptions, _only(table, ServingOptions), where)
    kind = backend_class(serving.kind)
    if issubclass(kind.Options, LocalOptions):
        table |= _only(overrides, LocalOptions)
    refuse_unknown(table, field_names(ServingOptions) | field_names(kind.Options), where)
    entry = BackendEntry(serving, kind, build(kind.Options, _only(table, kind.Options), where))
    if not all(entry.names):
        raise StartupError(f"{where} needs a model or a served_model_name")
    return entry
