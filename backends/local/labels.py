"""Gives each option of a question a label of one token, whose logit is the option's score."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from string import ascii_uppercase

from backends.contract.errors import RequestError
from backends.contract.questions import Question
from backends.models.decision_settings import SETTINGS_FILE, DecisionSettings
from backends.text.tokenizer import Tokenizer

TRUTH_LABELS = {"true": "Yes", "false": "No"}


@dataclass(frozen=True)
class LabelledQuestion:
    question: Question
    # Each option's label, in the order in which the prompt shows them.
    labels: dict[str, str]
    # The labels' tokens, in the order of the question's options.
    ids: tuple[int, ...]


class Labeller:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, settings: DecisionSettings) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._settings = settings
        self._tokens: dict[str, int | None] = {}

    def labelled(self, question: Question) -> LabelledQuestion:
        labels = self._labels(question)
        ids = []
        for option in question.options:
            token = self._token(labels[option])
            if token is None or token in ids:
                cause = f"the label {labels[option]!r:.40} is not one token of its own"
                raise RequestError(f"this model cannot answer a {question.kind}: {cause}")
            ids.append(token)
        return LabelledQuestion(question, labels, tuple(ids))

    def _labels(self, question: Question) -> dict[str, str]:
        options = self._settings.truth_values if question.kind == "noul" else question.options
        own = self._settings.labels.get(question.kind)
        if question.kind == "noul" and not own and self._has_truth_labels:
            return {option: TRUTH_LABELS[option] for option in options}
        labels = own or self._letters
        if len(labels) < len(options):
            source = SETTINGS_FILE if own else "vocabulary"
            raise RequestError(
                f"the question {question.name!r:.60} has {len(options)} options, and this model's "
                f"{source} has labels for {len(labels)}",
                param="questions",
            )
        return dict(zip(options, labels, strict=False))

    @cached_property
    def _has_truth_labels(self) -> bool:
        return None not in map(self._token, TRUTH_LABELS.values())

    @cached_property
    def _letters(self) -> list[str]:
        """A to Z, and then those of AA to ZZ that are one token."""
        pairs = map("".join, product(ascii_uppercase, repeat=2))
        return [label for label in (*ascii_uppercase, *pairs) if self._token(label) is not None]

    def _token(self, label: str) -> int | None:
        """Return the one token that spells a label, if there is one."""
        if label not in self._tokens:
            ids = self._tokenizer.encode(label, add_special_tokens=False)
            is_single = len(ids) == 1 and ids[0] != self._tokenizer.pretrained.unk_token_id
            self._tokens[label] = ids[0] if is_single and ids[0] < self._vocabulary else None
        return self._tokens[label]
