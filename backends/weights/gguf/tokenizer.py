"""Builds a tokenizer from a GGUF vocabulary, splitting text as llama.cpp does."""

from __future__ import annotations

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as FastTokenizer

from backends.contract.errors import StartupError, one_line
from backends.text.tokenizer import Tokenizer
from backends.weights.gguf.encoder_tokenizer import unigrams, word_pieces
from backends.weights.gguf.reader import GgufFile

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+"
_REST = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_THREE_DIGITS = rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_case(ending: str, digits: str) -> str:
    """Return a pattern that also splits words where their case changes."""
    words = (rf"{_LEAD}{body}{ending}" for body in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _BLANKS])


# Each pattern splits the pieces that the one before it left.
_SPLITS = {
    "llama-bpe": [_THREE_DIGITS],
    "smaug-bpe": [_THREE_DIGITS],
    "glm4": [_THREE_DIGITS],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}",
    ],
    "qwen2": [rf"{_WORDS}|\p{{N}}|{_REST}"],
    "qwen35": [
        rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
    ],
    "gpt-4o": [_by_case(f"{_CONTRACTIONS}?", r"\p{N}{1,3}")],
    "tekken": [_by_case("", r"\p{N}")],
    "smollm": [r"\p{N}", _GPT2],
    "gpt-2": [_GPT2],
    "default": [r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
}
PRE_TOKENIZERS = tuple(_SPLITS)
_ALIASES = {
    **dict.fromkeys(("llama3", "llama-v3", "lfm2", "falcon3"), "llama-bpe"),
    **dict.fromkeys(("dbrx", "chatglm-bpe"), "smaug-bpe"),
    **dict.fromkeys(("modern-bert", "olmo"), "gpt-2"),
    **dict.fromkeys(("refact", "starcoder", "command-r"), "smollm"),
    "deepseek-r1-qwen": "qwen2",
    "glm5": "glm4",
    "pixtral": "tekken",
}
# These take a whole word from the vocabulary before they try any merge.
WHOLE_WORDS_FIRST = ("llama-bpe", "tekken", "glm4")
_STARTING_WITH_BOS = ("llama-bpe", "tekken")
_ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")
_SPACE = "\u2581"


def gguf_tokenizer(file: GgufFile, *, strips_after_special: bool = False) -> Tokenizer:
    """Build a file's tokenizer, with its special tokens and its chat templates."""
    from transformers import PreTrainedTokenizerFast

    kind = file.optional("tokenizer.ggml.model", str)
    tokens = file.optional("tokenizer.ggml.tokens", list)
    if not tokens or kind in (None, "none"):
        raise StartupError(f"{file.path} has no vocabulary")
    # Each returns a tokenizer, and whether it adds BOS unless the file says otherwise.
    builders = {
        "gpt2": _byte_pairs,
        "llama": _sentence_pieces,
        "gemma4": _sentence_pieces,
        "bert": word_pieces,
        "t5": unigrams,
    }
    if kind not in builders:
        raise StartupError(f"{file.path} has the unsupported tokenizer model {kind!r}")
    types = file.optional("tokenizer.ggml.token_type", list) or [TokenType.NORMAL] * len(tokens)
    names = {name: _token(file, tokens, name) for name in ("bos", "eos")}
    try:
        fast, adds_bos = builders[kind](file, tokens)
        strips = strips_after_special and kind == "llama"
        fast.add_tokens(_added_tokens(tokens, types, strips=strips))
    except StartupError:
        raise
    except Exception as error:  # The tokenizers package raises plain Exception.
        raise StartupError(
            f"the vocabulary of {file.path} is malformed: {one_line(error)}"
        ) from error
    if fast.post_processor is None:
        _add_markers(fast, file, names, adds_bos)
    pretrained = PreTrainedTokenizerFast(
        tokenizer_object=fast,
        bos_token=names["bos"],
        eos_token=names["eos"],
        chat_template=_templates(file),
    )
    return Tokenizer(pretrained)


def _added_tokens(tokens: list[str], types: list[int], *, strips: bool) -> list[Any]:
    """Return the tokens that are never split. With `strips`, they take the space after them."""
    added = []
    for text, token_type in zip(tokens, types, strict=True):
        if token_type in _ADDED_TYPES:
            is_special = token_type != TokenType.USER_DEFINED
            rstrip = strips and text not in _NEVER_STRIP
            added.append(AddedToken(text, special=is_special, normalized=False, rstrip=rstrip))
    return added


def _templates(file: GgufFile) -> str | dict[str, str] | None:
    """Return the chat templates as transformers has them: one, or several by name."""
    prefix = "tokenizer.chat_template."
    named = {
        key.removeprefix(prefix): file.required(key, str)
        for key in file.metadata
        if key.startswith(prefix)
    }
    default = file.optional("tokenizer.chat_template", str)
    if not named:
        return default
    if default:
        named["default"] = default
    return named


def _token(file: GgufFile, tokens: list[str], name: str) -> str | None:
    token = file.optional(f"tokenizer.ggml.{name}_token_id", int)
    if token is not None and not 0 <= token < len(tokens):
        raise StartupError(f"in {file.path}, the {name} token {token} is outside the vocabulary")
    return None if token is None else tokens[token]


def _ids(tokens: list[str]) -> dict[str, int]:
    return {text: token for token, text in enumerate(tokens)}


def _byte_pairs(file: GgufFile, tokens: list[str]) -> tuple[Any, bool]:
    given = file.optional("tokenizer.ggml.pre", str)
    if not given:
        raise StartupError(
            f"{file.path} names no pre-tokenizer (tokenizer.ggml.pre), so text would be split "
            "unlike in training; convert the model again"
        )
    name = _ALIASES.get(given, given)
    if name not in _SPLITS:
        known = ", ".join(_SPLITS)
        raise StartupError(f"{file.path} has the unknown pre-tokenizer {given!r}; known: {known}")
    fast = FastTokenizer(
        models.BPE(_ids(tokens), _merges(file), ignore_merges=name in WHOLE_WORDS_FIRST)
    )
    fast.pre_tokenizer = pre_tokenizer_named(name)
    fast.decoder = decoders.ByteLevel()
    return fast, name in _STARTING_WITH_BOS


def pre_tokenizer_named(name: str) -> Any:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def _merges(file: GgufFile) -> list[tuple[str, str]]:
    pairs = []
    for merge in file.required("tokenizer.ggml.merges", list):
        # The first token may itself be a space.
        cut = merge.index(" ", 1)
        pairs.append((merge[:cut], merge[cut + 1 :]))
    return pairs


def _merges_by_score(file: GgufFile, ids: dict[str, int]) -> list[tuple[str, str]]:
    """Return merges with which BPE acts as SentencePiece: the best-scoring union first."""
    scores = file.required("tokenizer.ggml.scores", list)
    return [
        (text[:cut], text[cut:])
        for text in sorted(ids, key=lambda text: -scores[ids[text]])
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in ids and text[cut:] in ids
    ]


def _sentence_pieces(file: GgufFile, tokens: list[str]) -> tuple[Any, bool]:
    ids = _ids(tokens)
    has_merges = file.optional("tokenizer.ggml.model", str) == "gemma4"
    merges = _merges(file) if has_merges else _merges_by_score(file, ids)
    fast = FastTokenizer(models.BPE(ids, merges, byte_fallback=True))
    pads = not has_merges and file.optional("tokenizer.ggml.add_space_prefix", bool) is not False
    steps = [normalizers.Prepend(_SPACE)] if pads else []
    fast.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    fast.decoder = decoders.Sequence([*undo, decoders.Strip(" ", left=int(pads))])
    return fast, True


def _add_markers(fast: Any, file: GgufFile, names: dict[str, str | None], adds_bos: bool) -> None:
    """Make the tokenizer put BOS and EOS around a text, as far as the file asks for them."""

    def marker(name: str, default: bool) -> list[str]:
        is_wanted = file.optional(f"tokenizer.ggml.add_{name}_token", bool)
        if is_wanted is None:
            is_wanted = default
        text = names[name]
        return [text] if text and is_wanted else []

    before = marker("bos", adds_bos)
    after = marker("eos", False)
    fast.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(text, fast.token_to_id(text)) for text in {*before, *after}],
    )
