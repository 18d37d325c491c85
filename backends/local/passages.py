"""From texts, or a query and its documents, to what a model that pools takes."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers

from backends.contract.errors import RequestError, StartupError, one_line
from backends.models.family import RerankPrompt
from backends.text.control_tokens import ControlTokenGuard
from backends.text.tokenizer import Tokenizer, encode_within_budget


@dataclass(frozen=True)
class Passage:
    """The tokens of one input. Only those of its `text` may be cut."""

    before: Sequence[int]
    text: Sequence[int]
    after: Sequence[int]
    # Where the second text of a pair starts, for a model that tells the two apart.
    second_segment: int | None = None


class PlainPassages:
    """Puts texts between the tokenizer's special tokens. Those that a text spells stay text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._literal = tokenizers.Tokenizer.from_str(tokenizer.fast.to_str())
        self._literal.encode_special_tokens = True
        self._single = self._literal.encode("a")
        self._pair = self._literal.encode("a", "a")

    def ids(self, text: str) -> list[int]:
        return encode_within_budget(self._literal, text, add_special_tokens=False)[0]

    def single(self, text: str) -> Passage:
        before, after = _around_texts(self._single)
        return Passage(before, self.ids(text), after)

    def pair(self, query: Sequence[int], document: str) -> Passage:
        start, middle, end = _around_texts(self._pair)
        before = [*start, *query, *middle]
        segment_ids = self._pair.type_ids
        if not any(segment_ids):
            return Passage(before, self.ids(document), end)
        # The second segment may begin with some of the tokens between the two texts.
        document_start = self._pair.sequence_ids.index(1)
        separators = segment_ids[:document_start].count(1)
        return Passage(before, self.ids(document), end, len(before) - separators)


def _around_texts(sample: Any) -> list[list[int]]:
    """Return the tokens that were added before, between and after the texts of a sample."""
    runs: list[list[int]] = [[]]
    for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
        if text is None:
            runs[-1].append(token)
        elif text + 1 == len(runs):
            runs.append([])
    return runs


class PromptedPairs:
    """Writes the prompt that asks a language model whether a document answers a query."""

    def __init__(self, tokenizer: Tokenizer, usual: RerankPrompt | None) -> None:
        self._tokenizer = tokenizer
        self._guard = ControlTokenGuard(tokenizer)
        # Stands for the document while the prompt is written.
        self._mark = f"{secrets.randbits(128):039d}"
        has_template = self._has_template()
        # The family's prompt is used only if the model's template writes none.
        self._usual = None if has_template else usual
        if not (has_template or usual):
            raise StartupError("a reranker's chat template must write the roles query and document")

    def frame(self, query: str, instruction: str) -> tuple[str, list[int]]:
        """Return the text before a document, and the tokens after it."""
        query, instruction = self._guard.protect([query, instruction])
        if self._usual:
            given = {"instruction": instruction or self._usual.default_instruction, "query": query}
            prompt = self._usual.text.format(**given, document=self._mark)
        else:
            prompt = self._rendered(query, instruction)
        before, _, after = prompt.partition(self._mark)
        return before, self._guard.encode(after)

    def pair(self, before: str, after: Sequence[int], document: str) -> Passage:
        # In one piece, since the document's first token takes in the space before it.
        ids = self._guard.encode(before + self._guard.protect(document))
        start = len(self._guard.encode(before.rstrip(" ")))
        return Passage(ids[:start], ids[start:], after)

    def _has_template(self) -> bool:
        """Return whether the chat template writes a query and then one document."""
        query = self._mark[::-1]
        try:
            prompt = self._rendered(query, "")
        except RequestError:
            return False
        return query in prompt.partition(self._mark)[0] and prompt.count(self._mark) == 1

    def _rendered(self, query: str, instruction: str) -> str:
        messages = [{"role": "system", "content": instruction}] if instruction else []
        messages.append({"role": "query", "content": query})
        messages.append({"role": "document", "content": self._mark})
        try:
            return str(self._tokenizer.pretrained.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # A template may refuse with any exception.
            cause = self._guard.restore(one_line(error))[:300]
            raise RequestError(f"the model's template refused: {cause}", param="query") from error
