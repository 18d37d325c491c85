"""What a model's files say of how it answers questions. The layout is transformers'."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError
from backends.contract.questions import TRUTH_VALUES
from backends.text.files import read_json, read_text

SETTINGS_FILE = "decision.json"
TEMPLATE_FILE = "decision_template.jinja"
# Each describes a trained head, whose weights lie in a file of their own.
_HEAD_FILES = ("decision_config.json", "judge_config.json")
DECISION_FILES = (SETTINGS_FILE, TEMPLATE_FILE, *_HEAD_FILES)


@dataclass(frozen=True)
class DecisionSettings:
    """Its fields' names are hashed into the identity of a model that has any of the files."""

    # Both are by the kind of question.
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    temperatures: Mapping[str, float] = field(default_factory=dict)
    # The options of a noul, in the order of its labels.
    truth_values: Sequence[str] = TRUTH_VALUES
    template: str | None = None
    # Why the logits of labels would not be this model's answer, if so.
    obstacle: str | None = None


def read_decision_settings(folder: Path) -> DecisionSettings | None:
    """Return a model's own settings, if it has any."""
    if not any((folder / name).exists() for name in DECISION_FILES):
        return None
    path = folder / SETTINGS_FILE
    given = read_json(path)

    def setting(key: str, default: Any, is_valid: Callable[[Any], bool], shape: str) -> Any:
        value = given.get(key) or default
        if not is_valid(value):
            raise StartupError(f"in {path}, {key} must be {shape}")
        return value

    template = setting("chat_template", "", lambda value: isinstance(value, str), "text")
    if (folder / TEMPLATE_FILE).exists():
        template = read_text(folder / TEMPLATE_FILE)
    usual = list(TRUTH_VALUES)
    orders = (usual, usual[::-1])
    return DecisionSettings(
        setting("labels", {}, _are_labels, "lists of texts, by the type of question"),
        setting("temperature", {}, _are_temperatures, "positive numbers, by the type of question"),
        setting("noul_options", usual, orders.__contains__, '"true" and "false", in any order'),
        template or None,
        _obstacle(folder, given),
    )


def _are_labels(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_list_of_texts, value.values()))


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _are_temperatures(value: Any) -> bool:
    return isinstance(value, dict) and all(
        type(number) in (int, float) and number > 0 for number in value.values()
    )


def _obstacle(folder: Path, settings: Mapping[str, Any]) -> str | None:
    for name in _HEAD_FILES:
        if (folder / name).exists():
            return f"it decides with the head that its {name} describes, which is not supported"
    if settings.get("adapter"):
        return f"its {SETTINGS_FILE} names an adapter; merge that into the weights first"
    return None
