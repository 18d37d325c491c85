"""Writes the prompts of questions about one input. Each ends where a label would come."""

from __future__ import annotations

import secrets
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.templates.template import ChatTemplate
from backends.contract.errors import RequestError, one_line
from backends.contract.messages import ContentPart, Message
from backends.contract.questions import Decision, as_text
from backends.contract.request import Chat
from backends.local.labels import TRUTH_LABELS, LabelledQuestion
from backends.local.prompts import PromptPreparer
from backends.models.decision_settings import TEMPLATE_FILE

if TYPE_CHECKING:
    from backends.vision.tiles import Tile

# The shared part of the prompts ends with it. Tokenizers part a colon from the space after it.
_LEAD_IN = "Question:"
# Stands for a question while the chat template runs.
_SAMPLE = " x"
_NO_INSTRUCTIONS = "Which of these fits best?"
# In a model's own template: where the answer is read, and where no token may reach across.
_MARK = "<|mark|>"
_SPLIT = "<|split|>"


@dataclass(frozen=True)
class DecisionPrompts:
    """Each question's prompt is `shared`, and then its own `ending`."""

    shared: array[int]
    ending: Callable[[LabelledQuestion], list[int]]
    tiles: Sequence[Tile] = ()


class ChatPrompts:
    """Our own prompt, for any chat model. The input is rendered and tokenized once."""

    def __init__(self, template: ChatTemplate, preparer: PromptPreparer) -> None:
        self._guard = template.guard
        self._preparer = preparer
        self._lead_in = self._guard.encode(_LEAD_IN)

    def prompts(
        self, chat: Chat, decision: Decision, raise_if_cancelled: Callable[[], None]
    ) -> DecisionPrompts:
        sample = replace(chat, messages=_with_sample(chat.messages), thinking=False)
        encoded = self._preparer.encode(
            sample, add_special_tokens=False, raise_if_cancelled=raise_if_cancelled
        )
        _, _, closing = (encoded.text or "").rpartition(_LEAD_IN + _SAMPLE)
        sample_ids = self._after_lead_in(_SAMPLE + closing)
        if list(encoded.ids[-len(sample_ids) :]) != sample_ids:
            raise RequestError("this model's chat template does not end with the question")
        closing += _answer_opening(closing, encoded.shape.reasoning_format)

        def ending(labelled: LabelledQuestion) -> list[int]:
            return self._after_lead_in(f" {self._guard.protect(_wording(labelled))}{closing}")

        return DecisionPrompts(array("i", encoded.ids[: -len(sample_ids)]), ending, encoded.tiles)

    def _after_lead_in(self, text: str) -> list[int]:
        """Encode a text as it is in the midst of a prompt, where no space is put before it."""
        ids = self._guard.encode(_LEAD_IN + text)
        count = len(self._lead_in)
        return ids[count:] if ids[:count] == self._lead_in else self._guard.encode(text)


def _with_sample(messages: Sequence[Message]) -> list[Message]:
    """End a conversation with the sample question, in the user's turn."""
    *earlier, last = messages
    if last["role"] != "user":
        return [*messages, {"role": "user", "content": _LEAD_IN + _SAMPLE}]
    content = last.get("content") or ""
    parts: list[ContentPart]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    # Joining the texts adds another line break.
    parts.append({"type": "text", "text": f"\n{_LEAD_IN}{_SAMPLE}"})
    return [*earlier, {**last, "content": parts}]


def _answer_opening(prompt: str, reasoning_format: ReasoningFormat | None) -> str:
    """Return the tag that a model would write between this prompt and its answer, if any."""
    if reasoning_format is None or not reasoning_format.answer_opens:
        return ""
    if prompt.rstrip().endswith(reasoning_format.answer_opens):
        return ""
    has_reasoned = prompt.rstrip().endswith(reasoning_format.close)
    if reasoning_format.framing == "after_reasoning" and not has_reasoned:
        return ""
    return reasoning_format.answer_opens[0]


def _wording(labelled: LabelledQuestion) -> str:
    question = labelled.question
    lines = [as_text(question.instructions) or _NO_INSTRUCTIONS]
    for option, label in labelled.labels.items():
        description = as_text(question.options[option])
        if question.kind == "choice":
            lines.append(
                f"{label}. {option}: {description}" if description else f"{label}. {option}"
            )
        elif question.kind == "score":
            lines.append(f"{label}. {description}")
        elif description or label != TRUTH_LABELS[option]:
            lines.append(f"{label}: {description or option}")
    if question.kind == "noul":
        lines.append(f"Answer {' or '.join(labelled.labels.values())}.")
    else:
        lines.append("Answer with only the label of the best option.")
    return "\n".join(lines)


class OwnPrompts:
    """The prompt of a model's own decision template, which is rendered for each question."""

    def __init__(self, template: ChatTemplate, source: str) -> None:
        self._guard = template.guard
        self._tokenizer = template.tokenizer
        # Secret, so that a client's text cannot have them. Digits pass a template's filters.
        self._mark = f"{secrets.randbits(128):039d}"
        self._split = f"{secrets.randbits(128):039d}"
        self._source = source.replace(_MARK, self._mark).replace(_SPLIT, self._split)
        specials = (self._tokenizer.added[token] for token in sorted(self._tokenizer.special_ids))
        self._separator = next((token.content for token in specials if not token.rstrip), "")

    def prompts(
        self, chat: Chat, decision: Decision, raise_if_cancelled: Callable[[], None]
    ) -> DecisionPrompts:
        if decision.state is None or decision.images:
            message = f"with its {TEMPLATE_FILE}, this model takes one text or JSON as its input"
            raise RequestError(f"{message}, and neither pictures nor a conversation")
        state = self._guard.protect(decision.state)
        return DecisionPrompts(array("i"), lambda labelled: self._ids(state, labelled))

    def _ids(self, state: Any, labelled: LabelledQuestion) -> list[int]:
        # What follows the mark cannot change the logits before it.
        prompt, _, rest = self._rendered(state, labelled).partition(self._mark)
        if self._mark in rest:
            message = f"this model's {TEMPLATE_FILE} marks several places for a head to read"
            raise RequestError(f"{message}, which is not supported")
        first, *others = prompt.split(self._split)
        ids = self._guard.encode(first)
        for piece in others:
            # As after any special token, no space is put before it.
            ids += self._guard.encode(self._separator + piece)[1 if self._separator else 0 :]
        return ids

    def _rendered(self, state: Any, labelled: LabelledQuestion) -> str:
        question = labelled.question
        given = {
            "name": question.name,
            "type": question.kind,
            "instructions": question.instructions,
            "options": list(labelled.labels),
            "descriptions": [question.options[option] for option in labelled.labels],
        }
        shown = self._guard.protect(given) | {"labels": list(labelled.labels.values())}
        try:
            # A template for several questions gets one, so that no answer depends on the others.
            rendered = self._tokenizer.pretrained.apply_chat_template(
                [{"role": "user", "content": ""}],
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
                state=state,
                question=shown,
                questions=[shown],
            )
        except Exception as error:  # A template may refuse with any exception.
            cause = self._guard.restore(one_line(error))[:300]
            raise RequestError(f"the model's {TEMPLATE_FILE} refused: {cause}") from error
        return str(rendered)
