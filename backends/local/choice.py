"""Follows one sequence on the engine thread, and turns its tokens into deltas."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from backends.chat.parser import ReplyParser
from backends.contract.allowance import Allowance
from backends.contract.errors import GenerationError, RequestError, UnavailableError
from backends.contract.output import Delta, TokenInfo, Usage
from backends.local.prompts import EncodedPrompt
from backends.runtime.sequence_context import SequenceContext
from backends.text.detokenizer import Detokenizer
from backends.text.stops import StopFilter
from backends.text.tokenizer import Tokenizer
from scheduler.sequence import Finish
from scheduler.step import Token
from scheduler.thread import EngineStoppedError

if TYPE_CHECKING:
    from backends.chat.masks import Mask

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
        mask: Mask | None = None,
    ) -> None:
        self._index, self._prompt, self._tokenizer, self._sink = index, prompt, tokenizer, sink
        self._params, self._stop_ids = context.params, frozenset(context.stop_ids)
        self._text: Detokenizer | None = None
        if tokenizer:
            hidden = tokenizer.special_ids if self._params.skip_special_tokens else frozenset()
            hidden -= tokenizer.ids_of(prompt.shape.markers)
            # A grammar has ruled on every byte, a leading space included.
            starts_text = prompt.opens_reply and mask is None
            self._text = Detokenizer(tokenizer, hidden=hidden, starts_text=starts_text)
        self._mask, self._is_first = mask, True
        id_seed = repr((context.key, prompt.ids)).encode() if prompt.shape.tool_format else b""
        self._parser = ReplyParser(prompt.shape, id_seed)
        keep_match = self._params.include_stop_str_in_output
        self._stops = StopFilter(self._params.stop, keep_match=keep_match)
        self._prompt_info = prompt.describe(tokenizer) if return_prompt else None
        self._allowance, self._next_to_score = allowance, max(1, score_from)
        self._stop_reason: str | int | None = None
        self._generated = self._cached = self._reasoning_tokens = 0
        self._created, self._queue_seconds = time.perf_counter(), 0.0

    def on_admitted(self, cached_tokens: int) -> None:
        self._cached, self._queue_seconds = cached_tokens, time.perf_counter() - self._created

    def on_prompt_scores(self, tokens: list[Token]) -> None:
        assert self._prompt_info is not None
        described = self._prompt_info.tokens
        for index, token in enumerate(tokens, self._next_to_score):
            self._require_valid(token)
            described[index] = self._describe(token, described[index].offset)
        self._next_to_score += len(tokens)

    def on_token(self, token: Token) -> bool:
        self._require_valid(token)
        if token.logprob is not None:
            self._allowance.hold_scores(1 + len(token.top) + len(token.probed))
        self._generated += 1
        info, text = self._describe(token), ""
        is_stop = token.id in self._stop_ids
        if self._text:
            info.offset = self._text.length
            if not is_stop or self._params.include_stop_str_in_output:
                may_stop = self._generated >= self._params.min_tokens
                text = self._stops.push(self._text.push(token.id), may_stop=may_stop)
        self._stop_reason = token.id if is_stop else self._stops.match
        delta, was_reasoning = Delta(self._index, tokens=[info]), self._parser.is_reasoning
        self._parser.push(text, delta)
        self._reasoning_tokens += was_reasoning or self._parser.is_reasoning
        self._emit(delta)
        if self._mask and self._stop_reason is None:
            self._mask.advance(token.id)
        return self._stop_reason is not None

    def on_finish(self, reason: Finish, error: Exception | None) -> None:
        if self._mask:
            self._mask.close()
        if error is not None:
            self._sink(_as_request_error(error))
        elif reason is not Finish.ABORT:
            unfinished = self._text.flush() if self._text and not self._stops.match else ""
            last = Delta(self._index, stop_reason=self._stop_reason)
            self._parser.push(self._stops.flush() + unfinished, last, last=True)
            called = reason is Finish.STOP and self._parser.made_whole_calls
            last.finish_reason = "tool_calls" if called else str(reason)
            self._emit(last)

    def _emit(self, delta: Delta) -> None:
        if self._prompt_info:
            delta.prompt, self._prompt_info = self._prompt_info, None
        if self._is_first:
            delta.context, delta.prompt_ids = self._prompt.context, self._prompt.ids
            self._is_first = False
        counts = len(self._prompt.ids), self._generated, self._cached
        delta.usage = Usage(*counts, self._queue_seconds, self._reasoning_tokens)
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
            return TokenInfo(token.id, spell(token.id))
        top = [
            TokenInfo(other, spell(other), logprob, rank)
            for rank, (other, logprob) in enumerate(token.top, 1)
        ]
        probed = [TokenInfo(other, spell(other), logprob) for other, logprob in token.probed]
        return TokenInfo(token.id, spell(token.id), token.logprob, token.rank, top, probed, offset)


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, EngineStoppedError):
        return UnavailableError(str(error))
    return GenerationError(f"generation failed: {type(error).__name__}: {error}")
