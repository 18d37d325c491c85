"""How a backend tells the gateway what a request costs."""

from __future__ import annotations

from typing import Protocol, runtime_checkable


class Allowance:
    """What one HTTP request may make the server hold. Any thread may call it, and past a limit it
    raises `RequestError`. This base has no limits."""

    def hold_tokens(self, count: int) -> None:
        """Call with the length of each prompt."""

    def hold_input_tokens(self, count: int) -> None:
        """Call with the length of each text to embed or rerank."""

    def hold_values(self, count: int) -> None:
        """Call before making vectors with this many values in all."""

    def hold_scores(self, count: int) -> None:
        """Call before making this many `TokenInfo` objects for logprobs or an echo."""


UNLIMITED = Allowance()


@runtime_checkable
class ReportsWork(Protocol):
    """Deltas may be one of these. If not, work that no usage has shown is estimated."""

    def tokens_worked(self) -> int:
        """The prompt and generated tokens so far, read or not. Must not block."""
