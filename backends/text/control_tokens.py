"""Keeps control tokens that a client typed as ordinary characters.

Before a template runs, every control token in the client's strings is broken by a secret mark.
Whatever control tokens the rendered prompt then has are the template's own.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers

from backends.text.tokenizer import Tokenizer, encode_within_budget


class ControlTokenGuard:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = {tokenizer.added[token].content: token for token in tokenizer.special_ids}
        longest_first = sorted(self._ids, key=len, reverse=True)
        choices = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._control = re.compile(choices)
        self._first_character = re.compile(f"(?={choices})(.)", re.DOTALL)
        # Digits only, so that a template's filters (tojson, upper, trim) leave it whole.
        self._mark = f"{secrets.randbits(128):039d}"

    def protect(self, value: Any) -> Any:
        """Break the control tokens in all strings of a JSON value."""
        if isinstance(value, str):
            return self._first_character.sub(lambda match: match[1] + self._mark, value)
        if isinstance(value, Mapping):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        return [self.protect(item) for item in value] if isinstance(value, list | tuple) else value

    def restore(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, rendered: str) -> list[int]:
        if self._mark not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        literal, true_ids = self._literal_tokenizer
        pieces = [
            self._control.sub(lambda match: self._alias(self._ids[match[0]]), piece)
            for piece in rendered.split(self._mark)
        ]
        ids, _ = encode_within_budget(literal, "".join(pieces), add_special_tokens=False)
        return [true_ids.get(token, token) for token in ids]

    def _alias(self, token: int) -> str:
        return f"<{self._mark}:{token}>"

    @cached_property
    def _literal_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """A copy that spells control tokens out, and knows them under secret aliases instead.
        One pass over the whole prompt keeps all other text's ids as transformers gives them."""
        literal = tokenizers.Tokenizer.from_str(self._tokenizer.fast.to_str())
        literal.encode_special_tokens = True
        originals = {token: self._tokenizer.added[token] for token in self._ids.values()}
        literal.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(token), lstrip=old.lstrip, rstrip=old.rstrip, normalized=False
                )
                for token, old in originals.items()
            ]
        )
        return literal, {literal.token_to_id(self._alias(token)): token for token in originals}
