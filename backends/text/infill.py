"""Prompts that ask a model to fill the gap between two texts."""

from __future__ import annotations

from collections.abc import Sequence

from backends.contract.request import SourceFile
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
# The tokens before a repository's name and before each file's, in the models that have them.
_REPOSITORY_TOKENS = (("<|repo_name|>", "<|file_sep|>"), ("<repo_name>", "<file_sep>"))
# The texts that llama-server gives its models, and those models' users have come to rely on.
_REPOSITORY = "myproject"
_THIS_FILE = "filename"
_BETWEEN_SNIPPETS = "\n\n--- snippet ---\n\n"


class Infill:
    """Encodes fill-in-the-middle prompts for one model."""

    def __init__(self, tokenizer: Tokenizer, tokens: tuple[str, str, str]) -> None:
        self._tokens = tokens
        # A chat model's own end tokens may not include the one that ends a gap.
        ends = {*_ENDS, *tokens}
        self.end_ids = {token for token, added in tokenizer.added.items() if added.content in ends}
        ids = {added.content: token for token, added in tokenizer.added.items()}
        pairs = (pair for pair in _REPOSITORY_TOKENS if ids.keys() >= set(pair))
        self._repository_tokens = next(pairs, ())
        guarded = self.end_ids | {ids[text] for text in self._repository_tokens}
        self._guard = ControlTokenGuard(tokenizer, guarded)

    @staticmethod
    def of(tokenizer: Tokenizer) -> Infill | None:
        """Return the encoder for a vocabulary, or None if that has no tokens for infilling."""
        known = {added.content for added in tokenizer.added.values()}
        for tokens in _TOKENS:
            if all(token in known for token in tokens if token):
                return Infill(tokenizer, tokens)
        return None

    def encode(
        self, prefix: str, suffix: str, others: Sequence[SourceFile], *, add_special_tokens: bool
    ) -> list[int]:
        """Return the prompt for the gap between two texts. Control tokens in them stay text."""
        before_prefix, before_suffix, before_gap = self._tokens
        start = before_prefix + self._guard.protect(prefix)
        end = before_suffix + self._guard.protect(suffix)
        text = start + end + before_gap if before_gap else end + start
        return self._guard.encode(self._files(others) + text, add_special_tokens=add_special_tokens)

    def _files(self, files: Sequence[SourceFile]) -> str:
        """Return what stands before the file with the gap."""
        protect = self._guard.protect
        if not (files and self._repository_tokens):
            return "".join(_BETWEEN_SNIPPETS + protect(file.text) for file in files)
        before_repository, before_file = self._repository_tokens
        texts = [f"{file.name}\n{file.text}" for file in files]
        sections = [f"{before_repository}{_REPOSITORY}\n", *map(protect, texts), f"{_THIS_FILE}\n"]
        return before_file.join(sections)
