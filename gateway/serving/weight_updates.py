"""The weights that clients have given to models, which outlast a reload of the config."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from backends.runtime.options import FIRST_WEIGHT_VERSION
from gateway.config.schema import BackendEntry


@dataclass(frozen=True)
class _Update:
    folder: str
    # Its `state_of_weights`, so that later weights there never get this version's name.
    state: str
    version: str
    # How many updates the model has had.
    count: int


@dataclass(frozen=True)
class WeightUpdates:
    # Whether every local model names its version, as on a server that takes updates.
    are_expected: bool
    # By the model's name in the API and the model that its config names.
    _updates: dict[tuple[str, str], _Update] = field(default_factory=dict)

    def plus(
        self, configs: Sequence[BackendEntry], folder: str, state: str, version: str | None
    ) -> WeightUpdates:
        """Add an update of all the backends that serve one model."""
        keys = set(map(_key, configs))
        count = 1 + max(
            (self._updates[key].count for key in keys & self._updates.keys()), default=0
        )
        update = _Update(folder, state, version or str(count), count)
        return replace(self, _updates=self._updates | dict.fromkeys(keys, update))

    def applied(self, configs: Sequence[BackendEntry]) -> list[BackendEntry]:
        return [self._applied(config) if config.is_local else config for config in configs]

    def _applied(self, config: BackendEntry) -> BackendEntry:
        options = config.options
        if update := self._updates.get(_key(config)):
            options = replace(
                options,
                updated_weights=update.folder,
                updated_state=update.state,
                weight_version=update.version,
            )
        elif self.are_expected and options.weight_version is None:
            options = replace(options, weight_version=FIRST_WEIGHT_VERSION)
        return replace(config, options=options)


def _key(config: BackendEntry) -> tuple[str, str]:
    return config.names[0], config.options.model
