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
    """Only its `text` may be cut."""

    before: Sequence[int]
    text: Sequence[int]
    after: Sequence[int]
    second_segment: int | None = None


class PlainPassages:
    """Between the tokenizer's own start and end tokens. Those that a text spells stay text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._literal = tokenizers.Tokenizer.from_str(tokenizer.fast.to_str())
        self._literal.encode_special_tokens = True
        self._single, self._pair = self._literal.encode("a"), self._literal.encode("a", "a")

    def ids(self, text: str) -> list[int]:
        return encode_within_budget(self._literal, text, add_special_tokens=False)[0]

    def single(self, text: str) -> Passage:
        before, after = _around_texts(self._single)
        return Passage(before, self.ids(text), after)

    def pair(self, query: Sequence[int], document: str) -> Passage:
        start, middle, end = _around_texts(self._pair)
        # The second segment may begin with some of the tokens between the two.
        types = self._pair.type_ids
        lead = types[: self._pair.sequence_ids.index(1)].count(1)
        before = [*start, *query, *middle]
        return Passage(before, self.ids(document), end, len(before) - lead if any(types) else None)


def _around_texts(sample: Any) -> list[list[int]]:
    """The tokens that were added before, between and after the texts of a sample."""
    runs: list[list[int]] = [[]]
    for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
        if text is None:
            runs[-1].append(token)
        elif text + 1 == len(runs):
            runs.append([])
    return runs


class PromptedPairs:
    """For a language model that is asked whether a document answers a query."""

    def __init__(self, tokenizer: Tokenizer, usual: RerankPrompt | None) -> None:
        self._tokenizer, self._guard = tokenizer, ControlTokenGuard(tokenizer)
        self._mark = f"{secrets.randbits(128):039d}"
        is_own = self._has_template()
        self._usual = None if is_own else usual
        if not (is_own or usual):
            raise StartupError("a reranker's chat template must write the roles query and document")

    def frame(self, query: str, instruction: str) -> tuple[str, list[int]]:
        """The text before a document, and the tokens after it."""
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
        try:
            prompt = self._rendered(query := self._mark[::-1], "")
        except RequestError:
            return False
        return query in prompt.partition(self._mark)[0] and prompt.count(self._mark) == 1

    def _rendered(self, query: str, instruction: str) -> str:
        texts = {"system": instruction, "query": query, "document": self._mark}
        messages = [{"role": r, "content": t} for r, t in texts.items() if t or r == "query"]
        try:
            return str(self._tokenizer.pretrained.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # A template may refuse with any exception.
            cause = self._guard.restore(one_line(error))[:300]
            raise RequestError(f"the model's template refused: {cause}", param="query") from error
