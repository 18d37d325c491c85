"""Checks a request for embeddings or scores, and turns it into sequences for the scheduler."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from backends.contract.checks import check_number, check_token_ids
from backends.contract.errors import (
    ContextLengthError,
    GenerationError,
    RequestError,
    WrongTaskError,
    naming_prompt,
)
from backends.contract.output import Delta, Usage
from backends.contract.request import Chat, GenerationRequest, Pooling, Prompt
from backends.contract.sampling import SamplingParams
from backends.contract.sender import IgnoredFields
from backends.contract.vectors import packed
from backends.local.choice import Sink, as_request_error
from backends.local.passages import Passage, PlainPassages, PromptedPairs
from backends.local.prompts import always_wanted
from backends.models.families import family_of
from backends.models.source import ModelSource
from backends.runtime.sequence_context import SequenceContext
from scheduler.sequence import Finish, Sequence
from scheduler.step import Pooled, Token

_NO_SAMPLING = SamplingParams()
_OTHER_IDS = (
    ". Ids must be this model's own; LangChain's OpenAIEmbeddings sends tiktoken's, unless it has "
    "check_embedding_ctx_length=False"
)


class PoolingBuilder:
    # It has neither a conversation's template nor images.
    template = vision = None

    def __init__(self, source: ModelSource, width: int, context_length: int) -> None:
        assert source.retrieval is not None
        self.tokenizer, self._retrieval = (tokenizer := source.tokenizer), source.retrieval
        self._vocabulary: int = source.config.get_text_config().vocab_size
        self._width, self._context_length = width, context_length
        self._plain = PlainPassages(tokenizer) if tokenizer else None
        family = family_of(source.config.model_type)
        is_prompted = self._retrieval.task == "rerank" and not family.is_bidirectional
        self._prompted = (
            PromptedPairs(tokenizer, family.rerank_prompt) if tokenizer and is_prompted else None
        )

    def close(self) -> None:
        """It holds no process."""

    def warm_up_request(self) -> GenerationRequest:
        query = "" if self._retrieval.task == "rerank" else None
        return GenerationRequest([[0]], pooling=Pooling(query))

    def sequences(
        self,
        request: GenerationRequest,
        sink: Sink,
        check_wanted: Callable[[], None] = always_wanted,
    ) -> list[Sequence]:
        if request.pooling is None or request.task != self._retrieval.task:
            raise WrongTaskError(request.task)
        pooling, sequences = request.pooling, []
        if pooling.dimensions is not None:
            check_number("dimensions", pooling.dimensions, 1, self._width, whole=True)
        request.sender.allowance.hold_values(
            len(request.prompts) * (pooling.dimensions or self._width)
        )
        passage_of = self._reader(pooling, request.sender.ignored)
        salt = request.cache_scope
        normalise = pooling.normalise or self._retrieval.normalises
        for index, prompt in enumerate(request.prompts):
            check_wanted()
            with naming_prompt(index, len(request.prompts)):
                passage = passage_of(prompt) if isinstance(prompt, str) else self._given(prompt)
                kept = self._kept(passage, pooling)
            ids = [*passage.before, *passage.text[:kept], *passage.after]
            request.sender.allowance.hold_input_tokens(len(ids))
            context = SequenceContext(_NO_SAMPLING, 0, second_segment=passage.second_segment)
            reason = "length" if kept < len(passage.text) else "stop"
            delta = Delta(index, finish_reason=reason, usage=Usage(len(ids)))
            listener = _Result(delta, sink, pooling.dimensions, normalise)
            sequences.append(
                Sequence(
                    ids,
                    0,
                    listener,
                    context=context,
                    salt=salt,
                    client_id=request.sender.tenant,
                    request_id=request.sender.request_id,
                )
            )
        return sequences

    def _reader(self, pooling: Pooling, ignored: IgnoredFields) -> Callable[[str], Passage]:
        retrieval, plain = self._retrieval, self._plain
        if pooling.input_type and pooling.input_type not in retrieval.prompts:
            if pooling.needs_prompt:
                known = ", ".join(retrieval.prompts) or "none"
                message = f"this model has no prompt {pooling.input_type!r:.60}; it has {known}"
                raise RequestError(message, param="prompt_name")
            ignored.add("input_type")
        lead = retrieval.prompts.get(pooling.input_type or "", retrieval.default_prompt)
        cased = str.lower if retrieval.lowercases else str
        if plain is None:
            return _refuse_text
        if pooling.query is None:
            return lambda text: plain.single(cased(lead + text))
        if self._prompted:
            frame = self._prompted.frame(pooling.query, pooling.instruction or lead)
            return partial(self._prompted.pair, *frame)
        if pooling.instruction:
            raise RequestError("this model takes no instruction", param="instruction")
        query = plain.ids(cased(lead + pooling.query))
        return lambda text: plain.pair(query, cased(text))

    def _given(self, ids: Prompt) -> Passage:
        assert not isinstance(ids, str | Chat)
        try:
            check_token_ids(ids, self._vocabulary, "input")
        except RequestError as error:
            raise RequestError(f"{error}{_OTHER_IDS}", param="input") from None
        return Passage((), [*ids], ())

    def _kept(self, passage: Passage, pooling: Pooling) -> int:
        """How many tokens of its text."""
        fixed, length = len(passage.before) + len(passage.after), len(passage.text)
        room, param = (
            self._context_length - fixed,
            "input" if pooling.query is None else "documents",
        )
        if not fixed + length:
            raise RequestError(f"{param} must have at least one token", param=param)
        if room < 1:
            raise ContextLengthError(self._context_length, "the query leaves no room", "query")
        if pooling.truncate:
            return min(length, room, pooling.most_tokens or room)
        if length > room:
            detail = f"this text needs {fixed + length}. Split it, or set truncate"
            raise ContextLengthError(self._context_length, detail, param)
        return length


def _refuse_text(text: str) -> Passage:
    raise RequestError("with skip_tokenizer_init, inputs must be token ids", param="input")


@dataclass
class _Result:
    """Follows one prompt on the engine thread."""

    delta: Delta
    sink: Sink
    dimensions: int | None
    normalise: bool
    created: float = field(default_factory=time.perf_counter)
    values: NDArray[np.float32] | None = None

    def on_admitted(self, cached_tokens: int) -> None:
        usage = self.delta.usage
        assert usage is not None
        usage.cached_tokens, usage.queue_seconds = cached_tokens, time.perf_counter() - self.created

    def on_prompt_scores(self, tokens: list[Token]) -> None:
        """None are asked for."""

    def on_pooled(self, pooled: Pooled) -> None:
        self.values = pooled.values

    def on_token(self, token: Token) -> bool:
        return True

    def on_finish(self, reason: Finish, error: Exception | None) -> None:
        values, self.values = self.values, None
        if error is not None:
            self.sink(as_request_error(error))
        elif values is not None and not np.isfinite(values).all():
            self.sink(GenerationError("the model's result is not finite"))
        elif values is not None:
            self.delta.vector = packed(values[: self.dimensions], normalise=self.normalise)
            self.sink(self.delta)
