"""Restricts a reply's tokens by its grammar and its thinking budget."""

from __future__ import annotations

from array import array

from backends.chat.grammars.endings import may_change_mask
from backends.chat.grammars.masks import Bits, Mask
from backends.local.budget import ThinkingBudget
from backends.local.reply_text import ReplyText
from scheduler.guide import DraftWanted


class ReplyGuide:
    """The `Guide` of a sequence that has a grammar's `mask`, a `budget`, or both.

    Masks for drafted tokens come from the grammar alone. Where the budget or the reply's possible
    endings have a say too, the next token is not foreseeable, and the rest of a draft is dropped.
    """

    def __init__(self, text: ReplyText, mask: Mask | None, budget: ThinkingBudget | None) -> None:
        self._text = text
        self._mask = mask
        self._budget = budget
        # Without a grammar, a guess needs no masks, and is the draft as it stands.
        self._guess = array("i")
        self._advance_budget(reasoning_tokens=0)

    @property
    def is_foreseeable(self) -> bool:
        if self._budget and self._budget.is_forcing:
            return False
        return not (self._mask and may_change_mask(self._text.parser))

    @property
    def is_stuck(self) -> bool:
        """Whether the grammar allows no token at all."""
        return self._mask is not None and not self._mask.allowed(0).any()

    def advance(self, token: int, reasoning_tokens: int) -> None:
        """Move past a token that the reply's text has taken."""
        if self._mask:
            self._mask.advance(token)
        self._advance_budget(reasoning_tokens)

    def look_ahead(self, wanted: DraftWanted) -> None:
        self._guess = wanted.guess
        if self._mask:
            self._mask.look_ahead(wanted)

    def draft(self) -> array[int]:
        return self._mask.draft() if self._mask else self._guess

    def allowed(self, drafted: int) -> Bits | None:
        """Return the mask of the token that follows this many drafted ones, or None if all may."""
        if self._budget and self._budget.is_forcing:
            # A grammar lets reasoning end anywhere, so it has no objection to the budget.
            return self._budget.allowed()
        return self._mask.allowed(drafted) if self._mask else None

    def close(self) -> None:
        if self._mask:
            self._mask.close()

    def _advance_budget(self, reasoning_tokens: int) -> None:
        if self._budget:
            is_in_character = self._text.detokenizer.is_in_character
            self._budget.advance(
                self._text.parser, reasoning_tokens, is_in_character=is_in_character
            )
