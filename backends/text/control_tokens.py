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
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class ControlTokenGuard:
    def __init__(self, tokenizer: Tokenizer, markers: Collection[int] = ()) -> None:
        """`markers` are added tokens that give a prompt its structure, special or not."""
        self._tokenizer = tokenizer
        special = [tokenizer.added[token].content for token in tokenizer.special_ids]
        self._ids = {tokenizer.added[t].content: t for t in (*tokenizer.special_ids, *markers)}
        self._control = re.compile(_any_of(self._ids))
        self._start_of_special, self._start_of_any = (
            re.compile(f"(?={_any_of(texts)})(.)", re.DOTALL) for texts in (special, self._ids)
        )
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
            return list(map(broken, part)) if isinstance(part, list | tuple) else part

        return broken(value)

    def restore(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, rendered: str, *, add_special_tokens: bool = False) -> list[int]:
        if self._mark not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=add_special_tokens)
        literal, true_ids = self._literal_tokenizer
        pieces = [
            self._control.sub(lambda match: self._alias(self._ids[match[0]]), piece)
            for piece in rendered.split(self._mark)
        ]
        ids, _ = encode_within_budget(literal, "".join(pieces), add_special_tokens)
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
        literal.add_special_tokens([old.content for old in originals.values() if not old.special])
        literal.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(token), lstrip=old.lstrip, rstrip=old.rstrip, normalized=False
                )
                for token, old in originals.items()
            ]
        )
        return literal, {literal.token_to_id(self._alias(token)): token for token in originals}
