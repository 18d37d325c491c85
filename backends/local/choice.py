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
from scheduler.sequence import Finish
from scheduler.step import Pooled, Token
from scheduler.thread import EngineStoppedError

if TYPE_CHECKING:
    from backends.chat.grammars.masks import Mask
    from backends.local.budget import ThinkingBudget

Sink: TypeAlias = Callable[[Delta | RequestError], None]


class Choice:
    """Emits one delta for each token and a last one, so deltas never depend on timing."""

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
        mask: Mask | None = None,
        budget: ThinkingBudget | None = None,
    ) -> None:
        self._index, self._prompt, self._tokenizer, self._sink = index, prompt, tokenizer, sink
        self._params, self._stop_ids = context.params, frozenset(context.stop_ids)
        self._text, self._mask, self._budget, self._is_first = text, mask, budget, True
        self._prompt_info = prompt.describe(tokenizer) if return_prompt else None
        self._allowance, self._next_to_score = allowance, max(1, score_from)
        self._unsent: deque[Delta] = deque()
        self._stop_reason: str | int | None = None
        self._generated = self._cached = self._reasoning_tokens = 0
        self._created, self._queue_seconds = time.perf_counter(), 0.0
        self._spend_budget()

    def catch_up(self, known: list[int], check_wanted: Callable[[], None]) -> None:
        """Before it is submitted, take the tokens that an earlier run generated."""
        for token in known:
            check_wanted()
            self._unsent.append(delta := self._take(Token(token)))
            if not self._goes_on(delta):
                raise RequestError("resume has tokens after the end of the reply", param="resume")

    def on_admitted(self, cached_tokens: int) -> None:
        self._cached, self._queue_seconds = cached_tokens, time.perf_counter() - self._created

    def on_prompt_scores(self, tokens: list[Token]) -> None:
        for index, token in enumerate(tokens, self._next_to_score):
            self._require_valid(token)
            if index < len(self._prompt.ids):
                assert self._prompt_info is not None
                described = self._prompt_info.tokens
                described[index] = self._describe(token, described[index].offset)
            else:
                self._hold_scores(token)
                delta = self._unsent.popleft()
                delta.tokens = [self._describe(token, delta.tokens[0].offset)]
                self._emit(delta)
        self._next_to_score += len(tokens)

    def on_pooled(self, pooled: Pooled) -> None:
        """Do nothing: a model that generates pools nothing."""

    def on_token(self, token: Token) -> bool:
        self._require_valid(token)
        self._hold_scores(token)
        while self._unsent:
            self._emit(self._unsent.popleft())
        self._emit(delta := self._take(token))
        return not self._goes_on(delta)

    def _hold_scores(self, token: Token) -> None:
        if token.logprob is not None:
            self._allowance.hold_scores(1 + len(token.top) + len(token.probed))

    def _take(self, token: Token) -> Delta:
        self._generated += 1
        delta = Delta(self._index, tokens=[self._describe(token)])
        self._stop_reason = token.id if token.id in self._stop_ids else None
        if self._text:
            self._read(self._text, token.id, delta)
        delta.usage = self._usage()
        return delta

    def _goes_on(self, delta: Delta) -> bool:
        if self._stop_reason is not None:
            return False
        if self._mask:
            self._mask.advance(delta.tokens[0].id)
        self._spend_budget()
        return True

    def _usage(self) -> Usage:
        return Usage(
            len(self._prompt.ids), self._generated, reasoning_tokens=self._reasoning_tokens
        )

    def _read(self, text: ReplyText, token: int, delta: Delta) -> None:
        delta.tokens[0].offset, was_reasoning = text.decoder.length, text.parser.is_reasoning
        if self._stop_reason is None or self._params.include_stop_str_in_output:
            text.push(token, delta, may_stop=self._generated >= self._params.min_tokens)
        self._reasoning_tokens += was_reasoning or text.parser.is_reasoning
        if self._stop_reason is None:
            self._stop_reason = text.stop_string

    def _spend_budget(self) -> None:
        if self._budget and (text := self._text):
            used, unfinished = self._reasoning_tokens, text.decoder.is_in_character
            self._budget.advance(text.parser, used, is_in_character=unfinished)

    def on_finish(self, reason: Finish, error: Exception | None) -> None:
        if self._mask:
            self._mask.close()
        if error is not None:
            self._sink(as_request_error(error))
        elif reason is not Finish.ABORT:
            last, called = Delta(self._index, stop_reason=self._stop_reason), False
            if self._text:
                self._text.finish(last, is_cut=reason is not Finish.STOP)
                called = reason is Finish.STOP and self._text.made_whole_calls
            last.finish_reason = "tool_calls" if called else str(reason)
            self._emit(last)

    def _emit(self, delta: Delta) -> None:
        if self._prompt_info:
            delta.prompt, self._prompt_info = self._prompt_info, None
        if self._is_first:
            delta.context, delta.prompt_ids = self._prompt.context, self._prompt.ids
            delta.media_digest = self._prompt.media.digest if self._prompt.media else None
            self._is_first = False
        delta.usage = usage = delta.usage or self._usage()
        usage.cached_tokens, usage.queue_seconds = self._cached, self._queue_seconds
        self._sink(delta)

    def _require_valid(self, token: Token) -> None:
        if token.id >= 0:
            return
        if self._mask and not self._mask.allowed().any():
            raise RequestError("the grammar allows no token that this model has")
        raise GenerationError("no token could be chosen: the logits are not finite, or all banned")

    def _describe(self, token: Token, offset: int = 0) -> TokenInfo:
        spell = self._tokenizer.token_bytes if self._tokenizer else lambda _: b""
        if token.logprob is None:
            return TokenInfo(token.id, spell(token.id), offset=offset)
        top = [
            TokenInfo(other, spell(other), logprob, rank)
            for rank, (other, logprob) in enumerate(token.top, 1)
        ]
        probed = [TokenInfo(other, spell(other), logprob) for other, logprob in token.probed]
        return TokenInfo(token.id, spell(token.id), token.logprob, token.rank, top, probed, offset)


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, EngineStoppedError):
        return UnavailableError(str(error))
    return GenerationError(f"generation failed: {type(error).__name__}: {error}")
