"""One stream of tokens on its way through the scheduler."""

from __future__ import annotations

import enum
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Protocol

from scheduler.step import Token


class Finish(enum.StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"
    ERROR = "error"


class Listener(Protocol):
    """Follows one sequence. Called on the engine thread, so it must not block."""

    def on_admitted(self, cached_tokens: int) -> None: ...

    def on_prompt_scores(self, tokens: list[Token]) -> None: ...

    def on_token(self, token: Token) -> bool:
        """Take a generated token; return True if the sequence stops with it."""

    def on_finish(self, reason: Finish, error: Exception | None) -> None: ...


class Sequence:
    def __init__(
        self,
        prompt: Iterable[int],
        max_tokens: int,
        listener: Listener,
        *,
        context: Any = None,
        tenant: str = "",
        call: str = "",
        awaits: Callable[[], Future[Any] | None] | None = None,
        salt: bytes = b"",
        marks: Iterable[tuple[int, bytes]] = (),
        score_from: int | None = None,
        may_speculate: bool = True,
        known: Iterable[int] = (),
    ) -> None:
        """`context` is handed to the runner unread. Only sequences with one `salt` share
        cached blocks. `marks` identify content that token ids do not, by its first position.
        `known` tokens count as generated, and are computed like the prompt; all of these from
        index `score_from` on are scored. Seats and blocks are shared evenly between tenants, or
        between calls where there is no tenant. While `awaits` gives a future that is not done, the
        sequence sits steps out; if that fails, so does the sequence."""
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.tokens.extend(known)
        self.given_length = len(self.tokens)
        self.max_tokens = max_tokens
        self.listener = listener
        self.context = context
        self.tenant, self.owner = tenant, tenant or call
        self.awaits = awaits
        self.salt = salt
        self.marks = tuple(marks)
        self.may_speculate = may_speculate
        # Nothing predicts the first token, so it never has a score.
        self.next_to_score = self.given_length if score_from is None else max(score_from, 1)
        self.computed = 0
        # The most positions that it has had scheduled or cached, which preemption does not undo.
        self.reached = 0
        self.block_table = array("i")
        self.window_table = array("i")
        # Positions at which later prompts are likely to part from this one.
        self.likely_branches: tuple[int, ...] = ()
        self.block_hashes: list[bytes] = []
        self.admitted = False
        self.finished = False
        self.drafted = 0
        self.draft_limit = 0
        self.draft_misses = 0
        self.draft_after = 0

    def take_draft(self) -> array[int]:
        """Remove the drafted tokens from the end of `tokens`."""
        first, self.drafted = len(self.tokens) - self.drafted, 0
        draft = self.tokens[first:]
        del self.tokens[first:]
        return draft

    @property
    def is_held(self) -> bool:
        awaited = self.awaits() if self.awaits else None
        return awaited is not None and not (awaited.done() and awaited.exception() is None)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.drafted - self.prompt_length

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed; no cache hit may cover it."""
        if self.next_to_score < self.given_length:
            return self.next_to_score - 1
        return len(self.tokens) - self.drafted - 1
