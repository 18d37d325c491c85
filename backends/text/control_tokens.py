"""Keeps control tokens that a client typed as ordinary characters.

Before a template runs, every control token in the client's strings is broken by a secret mark.
Whatever control tokens the rendered prompt then has are the template's own.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from backends.text.tokenizer import Tokenizer, encode_within_budget


def _any_of(texts: Iterable[str]) -> str:
    """Return a pattern for the longest of the texts that matches."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def _first_character_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"(?={_any_of(texts)})(.)", re.DOTALL)


class ControlTokenGuard:
    """Marks the control tokens in clients' text, and encodes those as characters."""

    def __init__(self, tokenizer: Tokenizer, markers: Collection[int] = ()) -> None:
        """`markers` are added tokens that give a prompt its structure, special or not."""
        self._tokenizer = tokenizer
        special = [tokenizer.added[token].content for token in tokenizer.special_ids]
        control_ids = (*tokenizer.special_ids, *markers)
        self._ids = {tokenizer.added[token].content: token for token in control_ids}
        self._control = re.compile(_any_of(self._ids))
        self._start_of_special = _first_character_of(special)
        self._start_of_any = _first_character_of(self._ids)
        # Digits only, so that a template's filters (tojson, upper, trim) leave it whole.
        self._mark = f"{secrets.randbits(128):039d}"

    def protect(self, value: Any, *, only_special: bool = False) -> Any:
        """Break the control tokens in all strings of a JSON value."""
        start = self._start_of_special if only_special else self._start_of_any

        def broken(part: Any) -> Any:
            if isinstance(part, str):
                return start.sub(lambda match: match[1] + self._mark, part)
            if isinstance(part, Mapping):
                return {broken(key): broken(item) for key, item in part.items()}
            if isinstance(part, list | tuple):
                return [broken(item) for item in part]
            return part

        return broken(value)

    def restore(self, text: str) -> str:
        """Return a text without the marks that `protect` has put in."""
        return text.replace(self._mark, "")

    def encode(self, rendered: str, *, add_special_tokens: bool = False) -> list[int]:
        """Encode a prompt, in which only unmarked control tokens count as such."""
        if self._mark not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=add_special_tokens)
        literal, true_ids = self._literal_tokenizer
        segments = [
            self._control.sub(lambda match: self._alias(self._ids[match[0]]), segment)
            for segment in rendered.split(self._mark)
        ]
        ids, _ = encode_within_budget(literal, "".join(segments), add_special_tokens)
        return [true_ids.get(token, token) for token in ids]

    def _alias(self, token: int) -> str:
        return f"<{self._mark}:{token}>"

    @cached_property
    def _literal_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that spells control tokens out, and the true id of each alias in it.

        It knows the control tokens under secret aliases instead. One pass over the whole prompt
        keeps all other text's ids as transformers gives them.
        """
        literal = tokenizers.Tokenizer.from_str(self._tokenizer.fast.to_str())
        literal.encode_special_tokens = True
        originals = {token: self._tokenizer.added[token] for token in self._ids.values()}
        literal.add_special_tokens([old.content for old in originals.values() if not old.special])
        aliases = [
            tokenizers.AddedToken(
                self._alias(token), lstrip=old.lstrip, rstrip=old.rstrip, normalized=False
            )
            for token, old in originals.items()
        ]
        literal.add_tokens(aliases)
        true_ids = {literal.token_to_id(self._alias(token)): token for token in originals}
        return literal, true_ids
