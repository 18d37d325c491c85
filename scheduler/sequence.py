"""One stream of tokens on its way through the scheduler."""

from __future__ import annotations

import enum
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from scheduler.guide import Guide
from scheduler.step import Pooled, Token
from scheduler.whole_runs import WholeRuns


class Finish(enum.StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"
    ERROR = "error"


class Match(NamedTuple):
    """The number of a sequence's last tokens that a text has too, and what follows them there."""

    length: int
    draft: array[int]


class Fork(NamedTuple):
    """Where a prompt parts from its siblings, such as other questions about the same input."""

    position: int
    # The hash of an earlier sibling's block around that position, whose start may be copied.
    block_hash: bytes | None = None


class Listener(Protocol):
    """Follows one sequence. It is called on the engine thread, so it must not block."""

    def on_admitted(self, cached_tokens: int) -> None: ...

    def on_prompt_scores(self, tokens: list[Token]) -> None: ...

    def on_pooled(self, pooled: Pooled) -> None: ...

    def on_token(self, token: Token) -> bool:
        """Take a generated token. Return True if the sequence stops with it."""

    def on_finish(self, reason: Finish, error: Exception | None) -> None: ...


class Sequence:
    """A prompt and the tokens that have been generated after it.

    Args:
        context: What the runner needs, such as sampling settings. The scheduler does not read it.
        tenant: The client, on a server that has several. Batch slots and blocks are shared evenly
            between clients.
        request_id: Where there is no `tenant`, each request counts as a client.
        awaits: Gives a future, such as for a grammar's next mask. The sequence sits out steps
            until that is done, and fails if that fails.
        salt: Only sequences with the same salt share cached blocks.
        media_hashes: The first position and the hash of each image, whose token ids say nothing
            about its content.
        whole_runs: Ranges of the prompt that no step may cut. Each must fit a step.
        score_from: The index of the first given token whose logprob is wanted.
        guide: Makes the masks, if a grammar or a budget restricts its tokens.
        lookup: Takes its tokens and a limit, and finds a draft in a text of the sequence's own.
        expected: The same, for a text that it is all but sure to write. Its drafts are taken whole.
        known: Tokens that an earlier run generated. They are computed like the prompt.
        may_run_ahead: False if a step can be launched only once the last one's token is known.
    """

    def __init__(
        self,
        prompt: Iterable[int],
        max_tokens: int,
        listener: Listener,
        *,
        context: Any = None,
        tenant: str = "",
        request_id: str = "",
        awaits: Callable[[], Future[Any] | None] | None = None,
        salt: bytes = b"",
        media_hashes: Iterable[tuple[int, bytes]] = (),
        whole_runs: Iterable[range] = (),
        score_from: int | None = None,
        guide: Guide | None = None,
        lookup: Callable[[array[int], int], Match] | None = None,
        expected: Callable[[array[int], int], array[int]] | None = None,
        known: Iterable[int] = (),
        may_run_ahead: bool = True,
    ) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.tokens.extend(known)
        self.given_length = len(self.tokens)
        self.max_tokens = max_tokens
        self.listener = listener
        self.context = context
        # Names the client whose share it runs on.
        self.share_id = tenant or request_id
        self.awaits = awaits
        self.salt = salt
        self.media_hashes = tuple(media_hashes)
        self.whole_runs = WholeRuns(whole_runs)
        self.guide = guide
        self.lookup = lookup
        self.expected = expected
        self.may_run_ahead = may_run_ahead
        self.admitted = False
        self.finished = False

        # Nothing predicts the first token, so it never has a score.
        self.next_to_score = self.given_length if score_from is None else max(score_from, 1)
        # How many positions are in the cache. Preemption sets it back to 0.
        self.computed = 0
        # The most positions that it has had scheduled or cached, which preemption does not undo.
        self.reached = 0

        self.block_tables: tuple[array[int], ...] = ()
        self.block_hashes: list[bytes] = []
        # Positions at which later prompts are likely to part from this one.
        self.likely_branches: tuple[int, ...] = ()
        self.fork: Fork | None = None

        # During a step, the number of drafted tokens at the end of `tokens`.
        self.drafted = 0
        # The tokens that are worth verifying next. A guide makes its own draft of them.
        self.guess = array("i")

    def take_draft(self) -> array[int]:
        """Remove the drafted tokens from the end of `tokens`, and return them."""
        first = len(self.tokens) - self.drafted
        draft = self.tokens[first:]
        del self.tokens[first:]
        self.drafted = 0
        return draft

    @property
    def is_blocked(self) -> bool:
        """Whether it awaits something that has not succeeded yet."""
        awaited = self.awaits() if self.awaits else None
        if awaited is None:
            return False
        return not awaited.done() or awaited.exception() is not None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.drafted - self.prompt_length

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def least_slice(self) -> int:
        """The fewest tokens that its next slice can have."""
        return len(self.whole_runs.around(self.computed))

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed. No cache hit may cover it."""
        if self.next_to_score < self.given_length:
            return self.next_to_score - 1
        return len(self.tokens) - self.drafted - 1
