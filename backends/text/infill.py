"""Prompts that ask a model to fill the gap between two texts."""

from __future__ import annotations

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Infill:
    before_prefix: str
    before_suffix: str
    before_gap: str
    # A chat model's own end tokens may not include the one that ends a gap.
    end_ids: frozenset[int]

    @staticmethod
    def of(tokenizer: Tokenizer) -> Infill | None:
        ids = {each.content: token for token, each in tokenizer.added.items()}
        for tokens in _TOKENS:
            if all(each in ids for each in tokens if each):
                ends = frozenset(ids[each] for each in (*_ENDS, *tokens) if each in ids)
                return Infill(*tokens, ends)
        return None

    def prompt(self, prefix: str, suffix: str) -> str:
        if not self.before_gap:
            return self.before_suffix + suffix + self.before_prefix + prefix
        return self.before_prefix + prefix + self.before_suffix + suffix + self.before_gap
