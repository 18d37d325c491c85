"""What a backend answers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from backends.contract.receipt import Receipt
from backends.contract.speech import Speech, join_speech

# What vLLM and OpenAI write for a token that cannot be drawn, since JSON has no infinity.
_LEAST_IN_JSON = -9999.0


@dataclass(slots=True)
class TokenInfo:
    """A token, and its logprobs if they were asked for. `offset` is its place in the text."""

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


def json_logprob(token: TokenInfo) -> float | None:
    """Return a token's logprob as a number that JSON can hold."""
    return None if token.logprob is None else max(token.logprob, _LEAST_IN_JSON)


@dataclass(slots=True)
class PromptInfo:
    """A prompt's text and tokens, for an echo or for its logprobs."""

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
    """A fragment of a tool call. The first has `id` and `name`; later ones add to `arguments`."""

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
    """New output of one choice. Its last delta has a `finish_reason` and the final `usage`."""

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
    # Little-endian float32 values, for a request with `pooling` or a `decision`.
    vector: bytes = b""
    # From a classifier: the text's likeliest label. From one of tokens: each token with its own,
    # and the vector has a row for each.
    label: str | None = None
    labelled_tokens: Sequence[tuple[str, str]] = ()
    # For a request with a `transcription`.
    speech: Speech | None = None
    # With a choice's last delta, from a backend that gives any.
    receipt: Receipt | None = None

    @property
    def scores(self) -> int:
        """The number of `TokenInfo` objects that it has for logprobs and an echo."""
        count = 0
        if self.prompt:
            count += sum(1 + len(token.top) + len(token.probed) for token in self.prompt.tokens)
        for token in self.tokens:
            if token.logprob is not None:
                count += 1 + len(token.top) + len(token.probed)
        return count


def join_tool_calls(fragments: Iterable[ToolCall]) -> list[ToolCall]:
    """Join fragments into whole tool calls."""
    by_index: dict[int, list[ToolCall]] = {}
    for fragment in fragments:
        by_index.setdefault(fragment.index, []).append(fragment)
    tool_calls = []
    for index, parts in by_index.items():
        arguments = "".join(part.arguments for part in parts)
        tool_calls.append(ToolCall(index, parts[0].id, parts[0].name, arguments))
    return tool_calls


def receipt_of(choice: Delta) -> dict[str, Any]:
    """Return the receipt of a local model's finished choice, as JSON."""
    assert choice.receipt is not None
    return choice.receipt.as_json()


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """Join the deltas of one choice into a single one."""
    first = deltas[0]
    last = deltas[-1]
    tokens = [token for delta in deltas for token in delta.tokens]
    fragments = [fragment for delta in deltas for fragment in delta.tool_calls]
    speech = [delta.speech for delta in deltas if delta.speech]
    return Delta(
        index=last.index,
        text="".join(delta.text for delta in deltas),
        tokens=tokens,
        prompt=first.prompt,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        usage=last.usage,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=join_tool_calls(fragments),
        context=first.context,
        prompt_ids=first.prompt_ids,
        media_digest=first.media_digest,
        vector=last.vector,
        label=last.label,
        labelled_tokens=last.labelled_tokens,
        speech=join_speech(speech) if speech else None,
        receipt=last.receipt,
    )
