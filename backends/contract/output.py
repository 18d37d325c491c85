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
    reasoning_tokens: int = 0


@dataclass(slots=True)
class ToolCall:
    """A call's first piece has its `id` and `name`; later ones only add to its `arguments`."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass(frozen=True, slots=True)
class ContextReport:
    """What truncation did to a conversation."""

    compressed: bool
    prompt_tokens: int
    max_context: int
    budget: int
    strategy: str
    dropped_messages: int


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
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # These three come with the first delta only.
    context: ContextReport | None = None
    prompt_ids: Sequence[int] = ()
    # Of what the prompt's images and videos have become, if it has any.
    media_digest: str | None = None
    # Little-endian float32 values, for a request with `pooling`.
    vector: bytes = b""

    @property
    def scores(self) -> int:
        """How many objects for logprobs and an echo it has."""
        prompt = self.prompt.tokens if self.prompt else []
        scored = [token for token in self.tokens if token.logprob is not None]
        return sum(1 + len(token.top) + len(token.probed) for token in prompt + scored)


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """All deltas of one choice as a single one."""
    last, calls, arguments = deltas[-1], dict[int, ToolCall](), dict[int, list[str]]()
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        calls.setdefault(piece.index, ToolCall(piece.index, piece.id, piece.name))
        arguments.setdefault(piece.index, []).append(piece.arguments)
    for index, pieces in arguments.items():
        calls[index].arguments = "".join(pieces)
    return Delta(
        index=last.index,
        text="".join(delta.text for delta in deltas),
        tokens=[token for delta in deltas for token in delta.tokens],
        prompt=deltas[0].prompt,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        usage=last.usage,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=list(calls.values()),
        context=deltas[0].context,
        prompt_ids=deltas[0].prompt_ids,
        media_digest=deltas[0].media_digest,
        vector=last.vector,
    )
