"""A model's tokenizer, safe to share between threads, with the true bytes of each token."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from backends.contract.errors import StartupError
from backends.isolation.budget import Budget

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Cutting a text changes only the few tokens around the cut.
_PIECE, _TOKENS_OF_A_CUT = 1 << 18, 64
# Encoding takes about 70 bytes of memory for each byte of text, and more for each token.
_BYTES_BEING_ENCODED = Budget(5 << 20, largest_share=4 << 20)


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's stand-ins: printable bytes are themselves, the others follow from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


_BYTE_OF_CHARACTER = _byte_level_alphabet()


def encode_within_budget(fast: Any, text: str, add_special_tokens: bool) -> tuple[list[int], bool]:
    """The ids, and whether the tokenizer added the first one."""
    with _BYTES_BEING_ENCODED.using(len(text.encode(errors="replace"))):
        # The batch forms are the ones that release the GIL.
        [encoding] = fast.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids, bool(add_special_tokens and ids and encoding.special_tokens_mask[0])


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        """`pretrained` is a transformers tokenizer."""
        self.pretrained = pretrained
        if (fast := getattr(pretrained, "backend_tokenizer", None)) is None:
            raise StartupError(f"{type(pretrained).__name__} has no fast form (tokenizer.json)")
        self.fast = fast
        fast.no_truncation()
        fast.no_padding()
        self.eos_id: int | None = pretrained.eos_token_id
        self._bos_id: int | None = pretrained.bos_token_id
        self.added: dict[int, Any] = fast.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, each in self.added.items() if each.special)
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
        return ids[1:] if starts_with_added and ids[:2] == [self._bos_id] * 2 else ids

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Finds out in little time and memory, where encoding megabytes would take much of both."""
        if len(text) > tokens * self.longest_token:
            return True
        for start in range(0, len(text) if len(text) > _PIECE else 0, _PIECE):
            piece = self.encode(text[start : start + _PIECE], add_special_tokens=False)
            if (tokens := tokens - len(piece) + _TOKENS_OF_A_CUT) < 0:
                return True
        return False

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.fast.decode_batch([list(ids)], skip_special_tokens=False)[0])

    def added_within(self, texts: Collection[str]) -> dict[int, str]:
        """The added tokens that the texts contain, with their spellings."""
        joined = "\0".join(texts)
        added = self.added.items() if joined else ()
        return {token: each.content for token, each in added if each.content in joined}

    def spell(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self.token_bytes, ids))

    def token_bytes(self, token: int) -> bytes:
        """May be part of a character. Empty for ids that only pad the model's vocabulary."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._find_bytes(token)
        return known

    def _find_bytes(self, token: int) -> bytes:
        piece: str = self.fast.id_to_token(token) or ""
        if token in self.special_ids:
            return piece.encode()
        if "ByteLevel" in self._decoder:
            if token in self.added or not _BYTE_OF_CHARACTER.keys() >= set(piece):
                return piece.encode()
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if "ByteFallback" in self._decoder and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # Decoders treat a text's first token specially, so put another one in front.
        anchor = self.encode("a", add_special_tokens=False)
        return self.decode([*anchor, token]).removeprefix(self.decode(anchor)).encode()
