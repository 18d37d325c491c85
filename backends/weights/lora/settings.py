"""Reads an adapter's config, and refuses what we cannot honour."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError
from backends.text.files import read_json
from backends.weights.lora import CONFIG, WEIGHTS

# Those that we act on, that only steer training, or that the tensors' names repeat.
_KNOWN_SETTINGS = {
    "peft_type",
    "base_model_name_or_path",
    "revision",
    "init_lora_weights",
    "fan_in_fan_out",
    "r",
    "rank_pattern",
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "task_type",
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "bias",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
    "layers_to_transform",
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
}
# Other initialisations, such as PiSSA, change the base's weights too.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


def read_settings(folder: Path) -> dict[str, Any]:
    """Read and check the config of the adapter in a folder."""
    if not (folder / CONFIG).exists():
        raise StartupError(f"{folder} is not an adapter: it has no {CONFIG}")
    settings: dict[str, Any] = read_json(folder / CONFIG)
    check_settings(settings, str(folder / CONFIG))
    if not (folder / WEIGHTS).is_file():
        raise StartupError(f"{folder} has {CONFIG} but no {WEIGHTS}")
    return settings


def check_settings(settings: Mapping[str, Any], where: str) -> None:
    """Refuse settings that cannot be merged. The message calls their source `where`."""
    unusable = [name for name, value in settings.items() if value and name not in _KNOWN_SETTINGS]
    if settings.get("peft_type") != "LORA":
        unusable.append("peft_type")
    if settings.get("init_lora_weights") not in _PLAIN_INITIALISATIONS:
        unusable.append("init_lora_weights")
    if unusable:
        raise StartupError(
            f"{where} sets {unusable[0]} to {settings.get(unusable[0])!r:.60}, which we cannot "
            "merge; serve the result of peft's merge_and_unload()"
        )
    alphas = _pattern_values(settings, "alpha_pattern", where)
    _pattern_values(settings, "rank_pattern", where)
    for alpha in (settings.get("lora_alpha", 0), *alphas):
        if not (isinstance(alpha, Real) and math.isfinite(alpha)):
            raise StartupError(f"in {where}, each alpha must be a number, unlike {alpha!r:.60}")


def _pattern_values(settings: Mapping[str, Any], name: str, where: str) -> list[Any]:
    """Return the values of a setting whose keys must be regular expressions."""
    patterns = settings.get(name) or {}
    try:
        for pattern in patterns:
            re.compile(pattern)
        return list(patterns.values())
    except (AttributeError, TypeError, re.error) as error:
        raise StartupError(f"in {where}, {name} must map regular expressions to numbers") from error
