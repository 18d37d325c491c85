"""The tokenizers of BERT's GGUF files: word pieces, and XLM-RoBERTa's unigrams."""

from __future__ import annotations

from typing import Any

from gguf import TokenType
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as FastTokenizer

from backends.weights.gguf.reader import GgufFile

_SPACE = "\u2581"


def _token_id(file: GgufFile, names: tuple[str, ...], default: int) -> int:
    """Return the id of the first of these special tokens that the file names."""
    for name in names:
        token = file.optional(f"tokenizer.ggml.{name}_token_id", int)
        if token is not None:
            return token
    return default


def _frame(tokens: list[str], first: int, last: int, pair: str) -> Any:
    """Return the post-processor that puts two special tokens around a text or a pair."""
    marks = {"START": first, "END": last}
    special = [
        {"id": name, "ids": [token], "tokens": [tokens[token]]} for name, token in marks.items()
    ]
    return processors.TemplateProcessing("START $A END", pair, special)


def word_pieces(file: GgufFile, tokens: list[str]) -> tuple[Any, bool]:
    """Build a WordPiece tokenizer. Also return True, since its texts start with a marker."""
    types = dict(enumerate(file.optional("tokenizer.ggml.token_type", list) or ()))

    def spelled(token: int, text: str) -> str:
        # The file marks the pieces that start a word, where BERT marks the others.
        if types.get(token, TokenType.NORMAL) != TokenType.NORMAL:
            return text
        return text.removeprefix(_SPACE) if text.startswith(_SPACE) else f"##{text}"

    pieces = [spelled(token, text) for token, text in enumerate(tokens)]
    unknown = pieces[_token_id(file, ("unknown",), 100)]
    fast = FastTokenizer(
        models.WordPiece({text: token for token, text in enumerate(pieces)}, unk_token=unknown)
    )
    # No key says whether the model knows capitals, but then its vocabulary has some.
    is_cased = (
        file.optional("tokenizer.ggml.normalizer.lowercase", bool) is False
        or f"{_SPACE}A" in tokens
    )
    fast.normalizer = normalizers.BertNormalizer(lowercase=not is_cased)
    fast.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    fast.decoder = decoders.WordPiece()
    first = _token_id(file, ("cls", "bos"), 101)
    last = _token_id(file, ("seperator", "eos"), 102)
    fast.post_processor = _frame(pieces, first, last, "START $A END $B:1 END:1")
    return fast, True


def unigrams(file: GgufFile, tokens: list[str]) -> tuple[Any, bool]:
    """Build a Unigram tokenizer. Also return True, since its texts start with a marker."""
    scored = list(zip(tokens, file.required("tokenizer.ggml.scores", list), strict=True))
    fast = FastTokenizer(models.Unigram(scored, _token_id(file, ("unknown",), 3)))
    table = file.optional("tokenizer.ggml.precompiled_charsmap", list)
    steps = [normalizers.Precompiled(bytes(byte & 0xFF for byte in table))] if table else []
    if file.optional("tokenizer.ggml.remove_extra_whitespaces", bool):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    fast.normalizer = normalizers.Sequence(steps)
    scheme = "always" if file.optional("tokenizer.ggml.add_space_prefix", bool) else "never"
    fast.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    fast.decoder = decoders.Metaspace(prepend_scheme=scheme)
    first = _token_id(file, ("bos",), 0)
    last = _token_id(file, ("eos",), 2)
    fast.post_processor = _frame(tokens, first, last, "START $A END END $B END")
    return fast, True
