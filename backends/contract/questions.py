"""Typed questions about one input, and their answers. Both have the shape of System One's API."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from backends.contract.errors import RequestError
from backends.contract.messages import ContentPart, Message

MOST_QUESTIONS = 400
MOST_OPTIONS = 255
# A `noul` asks whether something is true.
Kind: TypeAlias = Literal["noul", "choice", "score"]
KINDS: tuple[Kind, ...] = get_args(Kind)
TRUTH_VALUES = ("true", "false")
# Text, or JSON that the model is shown as text.
Data: TypeAlias = str | Mapping[str, Any] | Sequence[Any]
_KEYS = {"type", "instructions", "criteria"}
_CRITERIA = {
    "noul": 'an object that describes "true" and "false"',
    "choice": "an object from each option to its description or null",
    "score": "a list of the levels' descriptions, the lowest first",
}


@dataclass(frozen=True)
class Question:
    name: str
    kind: Kind
    instructions: Data | None
    # Each option's description. A noul has `TRUTH_VALUES`, and a score "0", "1" and so on.
    options: Mapping[str, Data | None]

    def __post_init__(self) -> None:
        if not 1 <= len(self.options) <= MOST_OPTIONS:
            cause = f"needs 1 to {MOST_OPTIONS} options, and has {len(self.options)}"
            raise _refusal(self.name, cause)

    @staticmethod
    def parse(name: str, given: Any) -> Question:
        if not isinstance(given, Mapping) or given.get("type") not in KINDS:
            raise _refusal(name, f"needs a type, one of {', '.join(KINDS)}")
        if others := sorted(map(str, given.keys() - _KEYS)):
            raise _refusal(name, f"has {others[0]!r:.60}; it takes type, instructions and criteria")
        kind: Kind = given["type"]
        instructions = given.get("instructions")
        if not _is_data(instructions):
            raise _refusal(name, "needs instructions that are text, an object or a list")
        options = _options(kind, given.get("criteria"))
        if options is None or not all(map(_is_data, options.values())):
            raise _refusal(name, f"needs criteria that are {_CRITERIA[kind]}")
        if kind == "noul" and not (instructions or any(options.values())):
            raise _refusal(name, "needs instructions")
        return Question(name, kind, instructions, options)

    def as_json(self) -> dict[str, Any]:
        """Return what `parse` reads as this question."""
        criteria: Any = dict(self.options)
        if self.kind == "score":
            criteria = list(self.options.values())
        elif self.kind == "noul":
            criteria = {option: text for option, text in criteria.items() if text is not None}
        return {"type": self.kind, "instructions": self.instructions or "", "criteria": criteria}

    def answer(self, probabilities: Sequence[float]) -> dict[str, Any]:
        """Return the answer, from a probability for each option. Of equal ones, the first wins."""
        by_option = dict(zip(self.options, probabilities, strict=True))
        if self.kind == "noul":
            return {"type": "noul", "noul": by_option["true"]}
        best = max(by_option, key=by_option.__getitem__)
        fields: dict[str, Any]
        if self.kind == "choice":
            fields = {"choice": best, "confidence": _choice_confidence(probabilities)}
        else:
            fields = {
                "score": math.fsum(level * share for level, share in enumerate(probabilities)),
                "legend": dict(self.options),
                "confidence": _score_confidence(probabilities, int(best)),
            }
        return {"type": self.kind, **fields, "probabilities": by_option}


@dataclass(frozen=True)
class Decision:
    """The questions of a request whose one prompt is a chat, with a choice for each question.

    Each choice gets one delta, whose `vector` has the probabilities of the options.
    """

    questions: Sequence[Question]
    # What the chat was made from, unless the input is a conversation.
    state: Data | None = None
    images: Sequence[str] = ()


def parse_questions(given: Any) -> list[Question]:
    """Read questions that are keyed by their names."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise RequestError("questions must map names to questions", param="questions")
    check_question_count(len(given))
    return [Question.parse(name, question) for name, question in given.items()]


def check_question_count(count: int) -> None:
    if not 1 <= count <= MOST_QUESTIONS:
        message = f"a request takes 1 to {MOST_QUESTIONS} questions, and this one has {count}"
        raise RequestError(message, param="questions")


def as_text(data: Data | None) -> str:
    """Return text as it is, and anything else as JSON."""
    if data is None or isinstance(data, str):
        return data or ""
    try:
        return json.dumps(data, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"a state or a question is not JSON: {error}") from error


def message_of(state: Data, images: Sequence[str]) -> Message:
    """Return the user's message that shows a state and its pictures."""
    if not images:
        return {"role": "user", "content": as_text(state)}
    parts: list[ContentPart] = [{"type": "image_url", "image_url": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": as_text(state)}]}


def _options(kind: Kind, criteria: Any) -> dict[str, Any] | None:
    """Return the options that the criteria describe, or None if those have the wrong shape."""
    if kind == "score":
        if not isinstance(criteria, list | tuple) or None in criteria:
            return None
        return {str(level): description for level, description in enumerate(criteria)}
    if kind == "noul" and criteria is None:
        criteria = {}
    if not isinstance(criteria, Mapping) or not all(isinstance(key, str) for key in criteria):
        return None
    if kind == "choice":
        return dict(criteria)
    if criteria.keys() - set(TRUTH_VALUES):
        return None
    return {option: criteria.get(option) for option in TRUTH_VALUES}


def _is_data(value: Any) -> bool:
    return value is None or isinstance(value, str | Mapping | list | tuple)


def _refusal(name: str, cause: str) -> RequestError:
    return RequestError(f"the question {name!r:.60} {cause}", param="questions")


def _choice_confidence(probabilities: Sequence[float]) -> float:
    """Return how far the best option is on the way from chance to certainty."""
    chance = 1 / len(probabilities)
    if chance == 1:
        return 1.0
    return max(0.0, (max(probabilities) - chance) / (1 - chance))


def _score_confidence(probabilities: Sequence[float], best: int) -> float:
    """Return 1 if only the best level is possible, and 0 if levels scatter as equal ones would."""
    count = len(probabilities)
    if count == 1:
        return 1.0
    scatter = math.fsum(share * abs(level - best) for level, share in enumerate(probabilities))
    middle = (count - 1) / 2
    even_scatter = sum(abs(level - middle) for level in range(count)) / count
    return max(0.0, 1 - scatter / even_scatter)
