"""A model's tokenizer, safe to share between threads, with the true bytes of each token."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from backends.contract.errors import StartupError
from backends.isolation.budget import Budget

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CHUNK_CHARACTERS = 1 << 18
# Cutting a text changes only the few tokens around the cut.
_TOKENS_PER_CUT = 64
# Encoding takes about 70 bytes of memory for each byte of text, and more for each token.
_BYTES_BEING_ENCODED = Budget(5 << 20, largest_share=4 << 20)


def _byte_level_alphabet() -> dict[str, int]:
    """Return the byte that each character stands for in GPT-2's vocabularies."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    alphabet = {chr(byte): byte for byte in printable}
    others = [byte for byte in range(256) if byte not in printable]
    for code, byte in enumerate(others, 0x100):
        alphabet[chr(code)] = byte
    return alphabet


_BYTE_OF_CHARACTER = _byte_level_alphabet()


def encode_within_budget(fast: Any, text: str, add_special_tokens: bool) -> tuple[list[int], bool]:
    """Return a text's ids, and whether the tokenizer added the first one."""
    with _BYTES_BEING_ENCODED.using(len(text.encode(errors="replace"))):
        # The batch forms are the ones that release the GIL.
        [encoding] = fast.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids, bool(add_special_tokens and ids and encoding.special_tokens_mask[0])


class Tokenizer:
    """Wraps a transformers tokenizer, and uses its fast form."""

    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        fast = getattr(pretrained, "backend_tokenizer", None)
        if fast is None:
            raise StartupError(f"{type(pretrained).__name__} has no fast form (tokenizer.json)")
        self.fast = fast
        fast.no_truncation()
        fast.no_padding()
        self.eos_id: int | None = pretrained.eos_token_id
        self._bos_id: int | None = pretrained.bos_token_id
        self.added: dict[int, Any] = fast.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, added in self.added.items() if added.special)
        vocabulary = fast.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token: int = max(len(text.encode()) for text in vocabulary)
        self._decoder = repr(fast.decoder)
        self._bytes: dict[int, bytes] = {}
        letter = self.encode("a", add_special_tokens=False)
        # SentencePiece puts a space before a text, which decoding takes off again.
        self.pads_first_word = fast.decode(letter) == "a" and self.spell(letter) == b" a"

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        ids, starts_with_added = encode_within_budget(self.fast, text, add_special_tokens)
        if starts_with_added and ids[:2] == [self._bos_id, self._bos_id]:
            # The text has its own BOS.
            return ids[1:]
        return ids

    @property
    def added_bos(self) -> str:
        """The spelling of BOS if the tokenizer puts it before each text, and else nothing."""
        is_added = self.encode("", add_special_tokens=True)[:1] == [self._bos_id]
        return str(self.pretrained.bos_token) if is_added else ""

    def encode_piece(self, text: str) -> list[int]:
        """Encode a short text that continues another, so with no space put before it."""
        # After a line break, no tokenizer adds one.
        with_break: list[int] = self.fast.encode("\n" + text, add_special_tokens=False).ids
        ids = with_break[self._tokens_in_a_line_break :]
        if self.spell(ids) == text.encode():
            return ids
        alone: list[int] = self.fast.encode(text, add_special_tokens=False).ids
        return alone

    @cached_property
    def _tokens_in_a_line_break(self) -> int:
        return len(self.fast.encode("\n", add_special_tokens=False).ids)

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Tell whether a text has more tokens than a limit, without encoding megabytes at once."""
        if len(text) > tokens * self.longest_token:
            return True
        if len(text) <= _CHUNK_CHARACTERS:
            return False
        at_least = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            ids = self.encode(text[start : start + _CHUNK_CHARACTERS], add_special_tokens=False)
            at_least += len(ids) - _TOKENS_PER_CUT
            if at_least > tokens:
                return True
        return False

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.fast.decode_batch([list(ids)], skip_special_tokens=False)[0])

    def added_within(self, texts: Collection[str]) -> dict[int, str]:
        """Return the added tokens that the texts contain, with their spellings."""
        joined = "\0".join(texts)
        if not joined:
            return {}
        return {
            token: added.content for token, added in self.added.items() if added.content in joined
        }

    def spell(self, ids: Sequence[int]) -> bytes:
        """Return the bytes that the tokens stand for."""
        return b"".join(map(self.token_bytes, ids))

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, which may be part of a character. Padding ids have none."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        name: str = self.fast.id_to_token(token) or ""
        if token in self.special_ids:
            return name.encode()
        if "ByteLevel" in self._decoder:
            if token in self.added or not _BYTE_OF_CHARACTER.keys() >= set(name):
                return name.encode()
            return bytes(_BYTE_OF_CHARACTER[character] for character in name)
        byte_token = _BYTE_TOKEN.fullmatch(name)
        if byte_token and "ByteFallback" in self._decoder:
            return bytes.fromhex(byte_token[1])
        # Decoders treat a text's first token specially, so put another one in front.
        anchor = self.encode("a", add_special_tokens=False)
        return self.decode([*anchor, token]).removeprefix(self.decode(anchor)).encode()
