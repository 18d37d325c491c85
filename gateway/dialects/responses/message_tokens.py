"""Tells a message's own tokens from those of the reasoning and of tool calls."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate

from backends.contract.output import Delta, TokenInfo


class MessageTokens:
    """Picks the scored tokens of a reply's messages. It takes every delta, in order.

    A parser holds text back while that may be a tag, so a token's own delta may be empty. The
    token then belongs to whatever comes out next. This needs no help from the backend.
    """

    def __init__(self) -> None:
        self._held: list[TokenInfo] = []
        self._is_in_message = False
        self._has_output = False

    def take(self, delta: Delta) -> list[TokenInfo]:
        """Return the tokens that this delta shows to be part of a message."""
        self._held += [token for token in delta.tokens if token.logprob is not None]
        has_output = bool(delta.text or delta.reasoning or delta.tool_calls)
        if not has_output and not delta.finish_reason:
            return []
        tokens = self._held
        self._held = []
        if not has_output:
            # The reply's last tokens go with its last part. An empty reply is an empty message.
            return tokens if self._is_in_message or not self._has_output else []

        if not delta.text:
            tokens = []
        elif not self._is_in_message:
            tokens = _from_start_of(delta.text, tokens)
        self._is_in_message = bool(delta.text) and not delta.tool_calls
        self._has_output = True
        return tokens


def _from_start_of(text: str, tokens: list[TokenInfo]) -> list[TokenInfo]:
    """Drop the tokens before a message's first text, such as the tag that ends the reasoning."""
    start = b"".join(token.bytes for token in tokens).rfind(text.encode())
    if start < 0:
        return tokens
    ends = list(accumulate(len(token.bytes) for token in tokens))
    return tokens[bisect_right(ends, start) :]
