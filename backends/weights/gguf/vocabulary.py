"""States a tokenizer in a GGUF file's keys."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gguf import TokenType

from backends.contract.errors import StartupError
from backends.text.tokenizer import Tokenizer
from backends.weights.gguf.reader import GgufFile
from backends.weights.gguf.tokenizer import (
    PRE_TOKENIZERS,
    WHOLE_WORDS_FIRST,
    gguf_tokenizer,
    pre_tokenizer_named,
)

# It has all in which the known ways of splitting a text differ.
_SAMPLE = (
    "The miller's tide-mill, HE'LL say,\twon't turnAtAll in 1234567 years (or 12.5%)...\n\n"
    "  def f(x_1):\r\n        return x<=2/\n/3   \n ज्वार मिल 潮汐磨坊, Größe 🌊 $5+^~|end"
)
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def vocabulary_keys(
    tokenizer: Tokenizer, size: int, end_ids: Collection[int], architecture: str
) -> dict[str, Any]:
    """Return the keys for a model that has `size` tokens, or refuse a tokenizer that they lose."""
    model = json.loads(tokenizer.fast.to_str())["model"]
    if model["type"] != "BPE":
        raise StartupError(f"a tokenizer of the kind {model['type']} cannot be saved as GGUF")
    tokens = [tokenizer.fast.id_to_token(token) or f"[PAD{token}]" for token in range(size)]
    merges = [" ".join(pair) for pair in model["merges"]]
    keys: dict[str, Any] = {"tokens": tokens, "token_type": _token_types(tokenizer, tokens)}
    if not model["byte_fallback"]:
        pre = _pre_tokenizer_of(tokenizer, takes_whole_words=model["ignore_merges"])
        keys |= {"model": "gpt2", "pre": pre, "merges": merges}
    elif architecture == "gemma4":
        keys |= {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    else:
        keys |= {"model": "llama", "scores": _scores(tokens, model["merges"])}
        keys["add_space_prefix"] = tokenizer.pads_first_word
    keys |= _special_tokens(tokenizer, end_ids)
    stated = {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
    stated |= _template_keys(tokenizer.pretrained.chat_template)
    _check(tokenizer, stated)
    return stated


def _token_types(tokenizer: Tokenizer, tokens: list[str]) -> list[int]:
    def type_of(token: int, text: str) -> TokenType:
        if token in tokenizer.added:
            return TokenType.CONTROL if token in tokenizer.special_ids else TokenType.USER_DEFINED
        if token >= tokenizer.size:
            return TokenType.UNUSED
        return TokenType.BYTE if _BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL

    return [int(type_of(token, text)) for token, text in enumerate(tokens)]


def _pre_tokenizer_of(tokenizer: Tokenizer, *, takes_whole_words: bool) -> str:
    def pieces(pre_tokenizer: Any) -> list[str]:
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(_SAMPLE)]

    own = tokenizer.fast.pre_tokenizer
    wanted = pieces(own) if own else None
    alike = [name for name in PRE_TOKENIZERS if pieces(pre_tokenizer_named(name)) == wanted]
    if not alike:
        raise StartupError("the tokenizer splits text in a way that we have no GGUF name for")
    return max(alike, key=lambda name: (name in WHOLE_WORDS_FIRST) == takes_whole_words)


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Return scores with which SentencePiece joins pieces in the order of these merges."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(text, len(merges))) for text in tokens]


def _special_tokens(tokenizer: Tokenizer, end_ids: Collection[int]) -> dict[str, Any]:
    pretrained = tokenizer.pretrained
    other_ends = sorted(set(end_ids) - {tokenizer.eos_id})
    ids = {
        "bos": pretrained.bos_token_id,
        "eos": tokenizer.eos_id,
        "unknown": pretrained.unk_token_id,
        "padding": pretrained.pad_token_id,
        **dict(zip(("eot", "eom"), other_ends, strict=False)),
    }
    keys = {f"{name}_token_id": token for name, token in ids.items() if token is not None}
    if len(other_ends) > 2:
        keys["eos_token_ids"] = sorted(end_ids)
    adds_eos = tokenizer.encode("a", add_special_tokens=True)[-1] == tokenizer.eos_id
    return keys | {"add_bos_token": bool(tokenizer.added_bos), "add_eos_token": adds_eos}


def _template_keys(templates: str | dict[str, str] | None) -> dict[str, Any]:
    named = dict(templates) if isinstance(templates, dict) else {"default": templates or ""}
    keys: dict[str, Any] = {}
    if default := named.pop("default", None):
        keys["tokenizer.chat_template"] = default
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in named.items()}


def _check(tokenizer: Tokenizer, keys: dict[str, Any]) -> None:
    stated = gguf_tokenizer(GgufFile(Path("the new file"), keys, {}))
    wanted = tokenizer.encode(_SAMPLE, add_special_tokens=True)
    if stated.encode(_SAMPLE, add_special_tokens=True) != wanted:
        raise StartupError("the tokenizer would split text in another way if it were saved as GGUF")
