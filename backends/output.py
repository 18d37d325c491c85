"""What a backend answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(slots=True)
class TokenInfo:
    """A token, and its raw logprobs if they were asked for. `offset` is its place in the text."""

    id: int
    bytes: bytes
    logprob: float | None = None
    rank: int | None = None
    top: Sequence[TokenInfo] = ()
    probed: Sequence[TokenInfo] = ()
    offset: int = 0

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


@dataclass(slots=True)
class PromptInfo:
    text: str
    tokens: list[TokenInfo]


@dataclass(slots=True)
class Usage:
    """Totals of one choice so far."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    queue_seconds: float = 0.0


@dataclass(slots=True)
class Delta:
    """The next piece of one choice. Its last delta has a `finish_reason` and the final `usage`."""

    index: int = 0
    text: str = ""
    tokens: list[TokenInfo] = field(default_factory=list)
    prompt: PromptInfo | None = None
    finish_reason: str | None = None
    # The stop string or stop token that ended the choice.
    stop_reason: str | int | None = None
    usage: Usage | None = None


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """All deltas of one choice as a single one."""
    last = deltas[-1]
    return Delta(
        index=last.index,
        text="".join(delta.text for delta in deltas),
        tokens=[token for delta in deltas for token in delta.tokens],
        prompt=deltas[0].prompt,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        usage=last.usage,
    )
