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
from backends.local.choice import Sink, error_for_client
from backends.local.passages import Passage, PlainPassages, PromptedPairs
from backends.local.prompts import never_cancelled
from backends.models.families import family_of
from backends.models.source import ModelSource
from backends.runtime.sequence_context import SequenceContext
from backends.weights.lora.factors import PackedAdapter, with_digest
from scheduler.sequence import Finish, Sequence
from scheduler.step import Pooled, Token

_NO_SAMPLING = SamplingParams()
_OTHER_IDS = (
    ". Ids must be this model's own; LangChain's OpenAIEmbeddings sends tiktoken's, unless it has "
    "check_embedding_ctx_length=False"
)


class PoolingBuilder:
    """Builds the sequences of requests to a model that embeds or reranks."""

    # It has neither a chat template nor images.
    template = None
    vision = None

    def __init__(self, source: ModelSource, width: int, context_length: int) -> None:
        assert source.retrieval is not None
        tokenizer = source.tokenizer
        self.tokenizer = tokenizer
        self.adapter: PackedAdapter | None = None
        self._retrieval = source.retrieval
        self._vocabulary: int = source.config.get_text_config().vocab_size
        self._width = width
        self._context_length = context_length
        self._plain = PlainPassages(tokenizer) if tokenizer else None
        self._prompted: PromptedPairs | None = None
        family = family_of(source.config.model_type)
        if tokenizer and self._retrieval.task == "rerank" and not family.is_bidirectional:
            self._prompted = PromptedPairs(tokenizer, family.rerank_prompt)

    def close(self) -> None:
        """It holds no process."""

    def warm_up_request(self) -> GenerationRequest:
        query = "" if self._retrieval.task == "rerank" else None
        return GenerationRequest([[0]], pooling=Pooling(query))

    def sequences(
        self,
        request: GenerationRequest,
        sink: Sink,
        raise_if_cancelled: Callable[[], None] = never_cancelled,
    ) -> list[Sequence]:
        """Return a sequence for each input, whose one delta will go to `sink`."""
        pooling = request.pooling
        sender = request.sender
        if pooling is None or request.task != self._retrieval.task:
            raise WrongTaskError(request.task)
        if pooling.dimensions is not None:
            check_number("dimensions", pooling.dimensions, 1, self._width, whole=True)
        sender.allowance.hold_values(len(request.prompts) * (pooling.dimensions or self._width))
        prefix = self._prefix(pooling, sender.ignored)
        passage_of = self._passage_maker(pooling, prefix)
        prompt_tokens = self._unpooled_tokens(prefix)
        salt = with_digest(request.cache_scope, self.adapter)
        normalise = pooling.normalise or self._retrieval.normalises
        sequences = []
        for index, prompt in enumerate(request.prompts):
            raise_if_cancelled()
            with naming_prompt(index, len(request.prompts)):
                passage = passage_of(prompt) if isinstance(prompt, str) else self._of_ids(prompt)
                kept = self._tokens_to_keep(passage, pooling)
            ids = [*passage.before, *passage.text[:kept], *passage.after]
            sender.allowance.hold_input_tokens(len(ids))
            finish_reason = "length" if kept < len(passage.text) else "stop"
            delta = Delta(index, finish_reason=finish_reason, usage=Usage(len(ids)))
            sequence = Sequence(
                ids,
                max_tokens=0,
                listener=_PoolingListener(delta, sink, pooling.dimensions, normalise),
                context=SequenceContext(
                    _NO_SAMPLING,
                    0,
                    adapter=self.adapter,
                    second_segment=passage.second_segment,
                    pooled_from=prompt_tokens if isinstance(prompt, str) else 0,
                ),
                salt=salt,
                tenant=sender.tenant,
                request_id=sender.request_id,
            )
            sequences.append(sequence)
        return sequences

    def _passage_maker(self, pooling: Pooling, prefix: str) -> Callable[[str], Passage]:
        """Return the function that tokenizes each text of a request. A query is read only once."""
        plain = self._plain
        cased = str.lower if self._retrieval.lowercases else str
        if plain is None:
            return _refuse_text
        if pooling.query is None:
            return lambda text: plain.single(cased(prefix + text))
        if self._prompted:
            before, after = self._prompted.frame(pooling.query, pooling.instruction or prefix)
            return partial(self._prompted.pair, before, after)
        if pooling.instruction:
            raise RequestError("this model takes no instruction", param="instruction")
        query = plain.ids(cased(prefix + pooling.query))
        return lambda text: plain.pair(query, cased(text))

    def _unpooled_tokens(self, prefix: str) -> int:
        """Return how many of a text's first tokens the pooling leaves out."""
        if self._retrieval.pools_prompt or not prefix or self._plain is None:
            return 0
        alone = self._plain.single(prefix.lower() if self._retrieval.lowercases else prefix)
        return len(alone.before) + len(alone.text)

    def _prefix(self, pooling: Pooling, ignored: IgnoredFields) -> str:
        """Return the model's own prompt for the request's `input_type`, or its default one."""
        prompts = self._retrieval.prompts
        if pooling.input_type and pooling.input_type not in prompts:
            if pooling.needs_prompt:
                known = ", ".join(prompts) or "none"
                message = f"this model has no prompt {pooling.input_type!r:.60}; it has {known}"
                raise RequestError(message, param="prompt_name")
            ignored.add("input_type")
        return prompts.get(pooling.input_type or "", self._retrieval.default_prompt)

    def _of_ids(self, ids: Prompt) -> Passage:
        assert not isinstance(ids, str | Chat)
        try:
            check_token_ids(ids, self._vocabulary, "input")
        except RequestError as error:
            raise RequestError(f"{error}{_OTHER_IDS}", param="input") from None
        return Passage((), [*ids], ())

    def _tokens_to_keep(self, passage: Passage, pooling: Pooling) -> int:
        """Return how many tokens of a passage's text are used, or refuse it."""
        param = "input" if pooling.query is None else "documents"
        fixed = len(passage.before) + len(passage.after)
        length = len(passage.text)
        room = self._context_length - fixed
        if fixed + length == 0:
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
class _PoolingListener:
    """The listener of one input's sequence. It fills in the input's delta, and sends it."""

    delta: Delta
    sink: Sink
    dimensions: int | None
    normalise: bool
    created: float = field(default_factory=time.perf_counter)
    values: NDArray[np.float32] | None = None

    def on_admitted(self, cached_tokens: int) -> None:
        usage = self.delta.usage
        assert usage is not None
        usage.cached_tokens = cached_tokens
        usage.queue_seconds = time.perf_counter() - self.created

    def on_prompt_scores(self, tokens: list[Token]) -> None:
        """Do nothing: no scores are asked for."""

    def on_pooled(self, pooled: Pooled) -> None:
        self.values = pooled.values

    def on_token(self, token: Token) -> bool:
        return True

    def on_finish(self, reason: Finish, error: Exception | None) -> None:
        values = self.values
        self.values = None
        if error is not None:
            self.sink(error_for_client(error))
        elif values is not None and not np.isfinite(values).all():
            self.sink(GenerationError("the model's result is not finite"))
        elif values is not None:
            self.delta.vector = packed(values[: self.dimensions], normalise=self.normalise)
            self.sink(self.delta)
