"""Follows one sequence on the engine thread, and turns its tokens into deltas."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from backends.contract.errors import GenerationError, RequestError, UnavailableError
from backends.contract.output import Delta, TokenInfo, Usage
from backends.contract.sender import Allowance
from backends.local.prompts import EncodedPrompt
from backends.local.reply_text import ReplyText
from backends.runtime.sequence_context import SequenceContext
from backends.text.tokenizer import Tokenizer
from scheduler.guide import NO_DRAFT
from scheduler.sequence import Finish
from scheduler.step import Pooled, Token
from scheduler.thread import EngineStoppedError

if TYPE_CHECKING:
    from backends.local.guide import ReplyGuide

# Takes a request's deltas, or the error that ends it, on the engine thread.
Sink: TypeAlias = Callable[[Delta | RequestError], None]


class Choice:
    """The listener of one sequence.

    It emits one delta for each token and a last one, so deltas never depend on timing.
    """

    def __init__(
        self,
        index: int,
        prompt: EncodedPrompt,
        context: SequenceContext,
        tokenizer: Tokenizer | None,
        sink: Sink,
        *,
        return_prompt: bool,
        score_from: int,
        allowance: Allowance,
        text: ReplyText | None = None,
        guide: ReplyGuide | None = None,
    ) -> None:
        self._index = index
        self._prompt = prompt
        self._params = context.params
        self._stop_ids = frozenset(context.stop_ids)
        self._tokenizer = tokenizer
        self._sink = sink
        self._allowance = allowance
        self._text = text
        self._guide = guide

        self._prompt_info = prompt.describe(tokenizer) if return_prompt else None
        self._next_to_score = max(1, score_from)
        self._has_emitted = False
        # The deltas of an earlier run's tokens, which may still wait for their logprobs.
        self._known_deltas: deque[Delta] = deque()
        self._stop_reason: str | int | None = None

        self._generated_tokens = 0
        self._reasoning_tokens = 0
        self._cached_tokens = 0
        self._created_at = time.perf_counter()
        self._queue_seconds = 0.0

    def catch_up(self, known: list[int], raise_if_cancelled: Callable[[], None]) -> None:
        """Take the tokens that an earlier run generated, before the sequence is submitted."""
        for token_id in known:
            raise_if_cancelled()
            self._known_deltas.append(self._delta_of(Token(token_id)))
            if self._stop_reason is not None:
                raise RequestError("resume has tokens after the end of the reply", param="resume")
            if self._guide:
                self._guide.advance(token_id, self._reasoning_tokens)
                self._guide.look_ahead(NO_DRAFT)

    def on_admitted(self, cached_tokens: int) -> None:
        self._cached_tokens = cached_tokens
        self._queue_seconds = time.perf_counter() - self._created_at

    def on_prompt_scores(self, tokens: list[Token]) -> None:
        for position, token in enumerate(tokens, self._next_to_score):
            self._require_valid(token)
            if position < len(self._prompt.ids):
                assert self._prompt_info is not None
                described = self._prompt_info.tokens
                described[position] = self._describe(token, described[position].offset)
            else:
                self._hold_scores(token)
                delta = self._known_deltas.popleft()
                delta.tokens = [self._describe(token, delta.tokens[0].offset)]
                self._emit(delta)
        self._next_to_score += len(tokens)

    def on_pooled(self, pooled: Pooled) -> None:
        """Do nothing: a model that generates pools nothing."""

    def on_token(self, token: Token) -> bool:
        self._require_valid(token)
        self._hold_scores(token)
        while self._known_deltas:
            self._emit(self._known_deltas.popleft())
        self._emit(self._delta_of(token))
        if self._stop_reason is not None:
            return True
        if self._guide:
            self._guide.advance(token.id, self._reasoning_tokens)
        return False

    def on_finish(self, reason: Finish, error: Exception | None) -> None:
        if self._guide:
            self._guide.close()
        if error is not None:
            self._sink(error_for_client(error))
            return
        if reason is Finish.ABORT:
            return
        last = Delta(self._index, finish_reason=str(reason), stop_reason=self._stop_reason)
        if self._text:
            self._text.finish(last, is_cut=reason is not Finish.STOP)
            if reason is Finish.STOP and self._text.made_whole_calls:
                last.finish_reason = "tool_calls"
        self._emit(last)

    def _delta_of(self, token: Token) -> Delta:
        """Count a generated token, see whether it ends the reply, and return its delta."""
        self._generated_tokens += 1
        delta = Delta(self._index, tokens=[self._describe(token)])
        self._stop_reason = token.id if token.id in self._stop_ids else None
        if self._text:
            self._add_text(self._text, token.id, delta)
        delta.usage = self._usage()
        return delta

    def _add_text(self, text: ReplyText, token_id: int, delta: Delta) -> None:
        delta.tokens[0].offset = text.detokenizer.length
        was_reasoning = text.parser.is_reasoning
        if self._stop_reason is None or self._params.include_stop_str_in_output:
            text.push(token_id, delta, may_stop=self._generated_tokens >= self._params.min_tokens)
        # The tags at both ends count as reasoning.
        if was_reasoning or text.parser.is_reasoning:
            self._reasoning_tokens += 1
        if self._stop_reason is None:
            self._stop_reason = text.stop_string

    def _usage(self) -> Usage:
        return Usage(
            len(self._prompt.ids), self._generated_tokens, reasoning_tokens=self._reasoning_tokens
        )

    def _hold_scores(self, token: Token) -> None:
        if token.logprob is not None:
            self._allowance.hold_scores(1 + len(token.top) + len(token.probed))

    def _emit(self, delta: Delta) -> None:
        if not self._has_emitted:
            self._has_emitted = True
            delta.prompt = self._prompt_info
            self._prompt_info = None
            delta.context = self._prompt.context
            delta.prompt_ids = self._prompt.ids
            delta.media_digest = self._prompt.media.digest if self._prompt.media else None
        if delta.usage is None:
            delta.usage = self._usage()
        delta.usage.cached_tokens = self._cached_tokens
        delta.usage.queue_seconds = self._queue_seconds
        self._sink(delta)

    def _require_valid(self, token: Token) -> None:
        """Raise if the runner could choose no token, which it says with a negative id."""
        if token.id >= 0:
            return
        if self._guide and self._guide.is_stuck:
            raise RequestError("the grammar allows no token that this model has")
        raise GenerationError("no token could be chosen: the logits are not finite, or all banned")

    def _describe(self, token: Token, offset: int = 0) -> TokenInfo:
        """Return a runner's token, and its alternatives, with their bytes."""
        spell = self._tokenizer.token_bytes if self._tokenizer else _no_bytes
        if token.logprob is None:
            return TokenInfo(token.id, spell(token.id), offset=offset)
        top = [
            TokenInfo(other, spell(other), logprob, rank)
            for rank, (other, logprob) in enumerate(token.top, 1)
        ]
        probed = [TokenInfo(other, spell(other), logprob) for other, logprob in token.probed]
        return TokenInfo(token.id, spell(token.id), token.logprob, token.rank, top, probed, offset)


def _no_bytes(token_id: int) -> bytes:
    return b""


def error_for_client(error: Exception) -> RequestError:
    """Return the error to tell the client of a sequence that has failed."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, EngineStoppedError):
        return UnavailableError(str(error))
    return GenerationError(f"generation failed: {type(error).__name__}: {error}")
