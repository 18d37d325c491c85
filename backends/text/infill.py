"""Prompts that ask a model to fill the gap between two texts."""

from __future__ import annotations

from backends.text.control_tokens import ControlTokenGuard
from backends.text.tokenizer import Tokenizer

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# The tokens before the prefix, before the suffix, and before the gap.
_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    (f"<{_BAR}fim▁begin{_BAR}>", f"<{_BAR}fim▁hole{_BAR}>", f"<{_BAR}fim▁end{_BAR}>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    # Codestral puts the suffix first, and goes straight on from the prefix.
    ("[PREFIX]", "[SUFFIX]", ""),
)
_ENDS = (
    "<|endoftext|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "<|fim_pad|>",
    "▁<EOT>",
)


class Infill:
    """Encodes fill-in-the-middle prompts for one model."""

    def __init__(self, tokenizer: Tokenizer, tokens: tuple[str, str, str]) -> None:
        self._tokens = tokens
        # A chat model's own end tokens may not include the one that ends a gap.
        ends = {*_ENDS, *tokens}
        self.end_ids = {token for token, added in tokenizer.added.items() if added.content in ends}
        self._guard = ControlTokenGuard(tokenizer, self.end_ids)

    @staticmethod
    def of(tokenizer: Tokenizer) -> Infill | None:
        """Return the encoder for a vocabulary, or None if that has no tokens for infilling."""
        known = {added.content for added in tokenizer.added.values()}
        for tokens in _TOKENS:
            if all(token in known for token in tokens if token):
                return Infill(tokenizer, tokens)
        return None

    def encode(self, prefix: str, suffix: str, *, add_special_tokens: bool) -> list[int]:
        """Return the prompt for the gap between two texts. Control tokens in them stay text."""
        before_prefix, before_suffix, before_gap = self._tokens
        start = before_prefix + self._guard.protect(prefix)
        end = before_suffix + self._guard.protect(suffix)
        text = start + end + before_gap if before_gap else end + start
        return self._guard.encode(text, add_special_tokens=add_special_tokens)
