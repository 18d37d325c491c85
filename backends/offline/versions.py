"""The weights and adapters of an `Engine`, which a training loop replaces while calls run."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from backends.contract.errors import NotFoundError, StartupError
from backends.local.adapters import LoadedAdapter, OpenedAdapter, open_beside
from backends.local.model import LocalModel
from backends.models.updating import distinct_names
from backends.weights.hub import locate
from backends.weights.in_memory import LentTensors, NamedTensors
from backends.weights.lora.adapter import Adapter
from backends.weights.lora.settings import check_settings

Weights = str | os.PathLike[str] | NamedTensors


@dataclass(eq=False)
class Version:
    """A model that stays loaded for as long as anything refers to this object."""

    model: LocalModel


class Versions:
    """The current version of the base, under the name None, and that of each adapter."""

    def __init__(self, model: LocalModel) -> None:
        self._current: dict[str | None, Version] = {None: Version(model)}
        self._replaced: list[tuple[weakref.ref[Version], LocalModel]] = []
        self._updates = 0
        # The tensors that differ from those in the model's files.
        self._given_names: set[str] = set()
        self._changing = threading.Lock()

    def current(self, adapter: str | None = None) -> Version:
        # A call must not wait for an update.
        if self._replaced and self._changing.acquire(blocking=False):
            try:
                self._close_unused()
            finally:
                self._changing.release()
        version = self._current.get(adapter) if isinstance(adapter, str | None) else None
        if version is None:
            raise NotFoundError(f"there is no adapter named {adapter!r:.200}", param="adapter")
        return version

    def update_weights(self, weights: Weights, name: str | None) -> str:
        """Load new weights beside the old, and then switch to them, with all adapters."""
        with self._changing, ExitStack() as on_failure:
            self._close_unused()
            name = str(self._updates + 1 if name is None else name)
            base, given_names = self._load_weights(weights, name)
            on_failure.callback(base.close)
            models: dict[str | None, LocalModel] = {None: base}
            for adapter_name, adapter in self._adapters().items():
                models[adapter_name] = base.with_adapter(adapter)
                on_failure.callback(models[adapter_name].close)
            on_failure.pop_all()
            self._updates += 1
            self._given_names = given_names
            self._switch_to({key: Version(model) for key, model in models.items()})
            self._close_unused()
        return name

    def load_adapter(self, name: str, weights: Weights, config: Any) -> str:
        if not (isinstance(name, str) and name):
            raise StartupError("an adapter needs a name")
        with self._changing:
            base = self._base()
            adapter = _open_adapter(base, weights, config).load()
            self._switch_to(self._current | {name: Version(base.with_adapter(adapter))})
            self._close_unused()
        return adapter.version

    def unload_adapter(self, name: str) -> None:
        with self._changing:
            if name not in self._adapters():
                raise NotFoundError(f"there is no adapter named {name!r:.200}", param="name")
            self._switch_to({key: each for key, each in self._current.items() if key != name})
            self._close_unused()

    def close(self) -> None:
        with self._changing:
            for version in self._current.values():
                version.model.close()
            for _, model in self._replaced:
                model.close()

    def _base(self) -> LocalModel:
        base = self._current[None].model
        # This raises once the engine has been shut down.
        _ = base.builder
        return base

    def _adapters(self) -> dict[str, LoadedAdapter]:
        models = {name: version.model for name, version in self._current.items()}
        return {name: model.adapter for name, model in models.items() if name and model.adapter}

    def _load_weights(self, weights: Weights, name: str) -> tuple[LocalModel, set[str]]:
        """Return the new base, and the names of its tensors that are in no file."""
        base = self._base()
        options = replace(base.options, weight_version=name, download=False)
        if isinstance(weights, str | os.PathLike):
            folder = Path(weights).expanduser().absolute()
            return base.with_weights(replace(options, updated_weights=str(folder))), set()
        with closing(LentTensors(weights)) as lent:
            names = distinct_names(lent.tensors)
            if missing := self._given_names - names:
                raise StartupError(
                    f"an earlier update gave {min(missing)}, so this one must give it too"
                )
            return base.with_weights(options, lent), names

    def _switch_to(self, versions: dict[str | None, Version]) -> None:
        earlier = self._current
        self._current = versions
        for version in earlier.values():
            if version not in versions.values():
                self._replaced.append((weakref.ref(version), version.model))

    def _close_unused(self) -> None:
        """Close what no call uses. A finalizer could run on the very thread that it must stop."""
        for reference, model in list(self._replaced):
            if reference() is None:
                self._replaced.remove((reference, model))
                model.close()


def _open_adapter(base: LocalModel, weights: Weights, config: Any) -> OpenedAdapter:
    targets = base.core.adapter_targets
    if isinstance(weights, str | os.PathLike):
        if config is not None:
            raise StartupError("config is for tensors; an adapter's files have their own")
        return open_beside(targets, locate(os.fspath(weights), download=base.options.download))
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise StartupError("an adapter's tensors need a config: peft's LoraConfig, or its dict")
    settings = {"peft_type": "LORA", **settings}
    check_settings(settings, "the config")
    return OpenedAdapter(targets.of_peft(Adapter(settings, LentTensors(weights).tensors, None)))
