"""Tells whether a GGUF file's chat template can stand in for Ollama's Go template.

Most of Ollama's models have a Go template that only translates the file's own, and a manifest does
not say whether a Modelfile has replaced it. So the two are compared by the words that they write.
"""

from __future__ import annotations

import re

_ACTION = re.compile(r"\{\{-?\s*(.*?)\s*-?\}\}", re.DOTALL)
_OPENS_BLOCK = re.compile(r"(if|range|with|define|block)\b")
# Translations word these branches in their own way.
_OPTIONAL_FEATURE = re.compile(r"tool|suffix|think", re.IGNORECASE)
_TURN_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z]+\]|###")
# Jinja templates may take these from the messages.
_ROLES = "system user assistant"


def lost_from_template(go_template: str, jinja_template: str, end_tokens: str) -> str | None:
    """Says what the Go template does to a plain chat and the Jinja one does not, if anything.

    `end_tokens` spells the tokens that Jinja templates know as bos_token and eos_token."""
    written = _words(_plain_text(go_template))
    if not written and _TURN_MARKER.search(jinja_template):
        return "it marks no turns, unlike the GGUF file's"
    unescaped = jinja_template.replace("\\n", " ")
    known = set(_words(f"{unescaped} {end_tokens} {_ROLES}"))
    lost = [word for word in dict.fromkeys(written) if word not in known]
    if lost:
        return f"the GGUF file's lacks its words {' '.join(lost[:8])!r}"
    return None


def _plain_text(go_template: str) -> str:
    """Return the literal text outside the branches for tools, reasoning and infilling."""
    segments = _ACTION.split(go_template)
    kept = [segments[0]]
    # For each open block, whether its present branch is for such a feature.
    is_optional: list[bool] = []
    for action, text in zip(segments[1::2], segments[2::2], strict=True):
        is_else = re.match(r"else\b", action) is not None
        if is_optional and (is_else or action == "end"):
            is_optional.pop()
        if is_else or _OPENS_BLOCK.match(action):
            names_feature = _OPTIONAL_FEATURE.search(action) is not None
            is_optional.append(names_feature and ".System" not in action)
        if not any(is_optional):
            kept.append(text)
    return " ".join(kept)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())
