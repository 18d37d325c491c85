"""Checks a request for embeddings, scores or labels, and turns it into sequences."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from backends.chat.templates.template import ChatTemplate
from backends.contract.checks import check_number, check_token_ids
from backends.contract.errors import (
    ContextLengthError,
    GenerationError,
    RequestError,
    StartupError,
    WrongTaskError,
    naming_prompt,
)
from backends.contract.output import Delta, Usage
from backends.contract.request import Chat, GenerationRequest, Pooling, Prompt, Task
from backends.contract.sampling import SamplingParams
from backends.contract.sender import IgnoredFields
from backends.contract.tasks import TASKS_OF_KIND
from backends.contract.vectors import packed
from backends.local.choice import Sink, error_for_client
from backends.local.classifier import Classifier
from backends.local.passages import Passage, PlainPassages, PromptedPairs
from backends.local.prompts import never_cancelled
from backends.models.families import family_of
from backends.models.source import ModelSource
from backends.runtime.options import LocalOptions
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
    """Builds the sequences of requests to a model that embeds, reranks or classifies."""

    vision = None

    def __init__(
        self, source: ModelSource, options: LocalOptions, width: int, context_length: int
    ) -> None:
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
        lacking: set[Task] = set()
        self._classifier: Classifier | None = None
        if self._retrieval.task != "embed":
            self._classifier = Classifier(source.config, self._retrieval)
        # A language model that reranks by its logits means nothing without its prompt.
        has_head = self._classifier is not None and not self._retrieval.answers
        if self._retrieval.answers:
            lacking = {"classify", "pool"}
        if tokenizer and self._retrieval.task == "rerank" and not family.is_bidirectional:
            try:
                self._prompted = PromptedPairs(tokenizer, family.rerank_prompt)
            except StartupError:
                if not has_head:
                    raise
                # A reward model, whose template knows only conversations.
                lacking = {"rerank", "score"}
        usual = TASKS_OF_KIND[self._retrieval.task]
        self.tasks = tuple(task for task in usual if task not in lacking)
        self.template: ChatTemplate | None = None
        if has_head and tokenizer and tokenizer.pretrained.chat_template:
            self.template = ChatTemplate(tokenizer, options.default_chat_template_kwargs)

    def close(self) -> None:
        """It holds no process."""

    def warm_up_request(self) -> GenerationRequest:
        pooling = Pooling(task="pool") if "pool" in self.tasks else Pooling(query="")
        return GenerationRequest([[0]], pooling=pooling)

    def sequences(
        self,
        request: GenerationRequest,
        sink: Sink,
        raise_if_cancelled: Callable[[], None] = never_cancelled,
    ) -> list[Sequence]:
        """Return a sequence for each input, whose one delta will go to `sink`."""
        pooling = request.pooling
        sender = request.sender
        if pooling is None or request.task not in self.tasks:
            raise WrongTaskError(request.task)
        self._check(pooling)
        prefix = self._prefix(pooling, sender.ignored)
        queries = pooling.queries
        passage_of = self._passage_maker(pooling, queries[0] if queries else pooling.query, prefix)
        prompt_tokens = self._unpooled_tokens(prefix)
        salt = with_digest(request.cache_scope, self.adapter)
        sequences = []
        for index, prompt in enumerate(request.prompts):
            raise_if_cancelled()
            with naming_prompt(index, len(request.prompts)):
                if 0 < index < len(queries):
                    passage_of = self._passage_maker(pooling, queries[index], prefix)
                passage = self._passage(prompt, passage_of, sender.ignored)
                kept = self._tokens_to_keep(passage, pooling)
            ids = [*passage.before, *passage.text[:kept], *passage.after]
            sender.allowance.hold_input_tokens(len(ids))
            token_names = self._token_names(ids)
            vectors = max(1, len(token_names))
            sender.allowance.hold_values(vectors * (pooling.dimensions or self._width))
            finish_reason = "length" if kept < len(passage.text) else "stop"
            delta = Delta(index, finish_reason=finish_reason, usage=Usage(len(ids)))
            sequence = Sequence(
                ids,
                max_tokens=0,
                listener=_PoolingListener(delta, sink, partial(self._fill, pooling, token_names)),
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

    def _check(self, pooling: Pooling) -> None:
        """Refuse the settings that are for another kind of model."""
        if self._classifier and pooling.dimensions is not None:
            raise RequestError("dimensions is for embeddings, not for labels", param="dimensions")
        if pooling.dimensions is not None:
            check_number("dimensions", pooling.dimensions, 1, self._width, whole=True)
        if not (self._classifier or pooling.uses_activation):
            message = "use_activation must be true: embeddings are as the model's files define them"
            raise RequestError(message, param="use_activation", code="unsupported_parameter")

    def _fill(
        self, pooling: Pooling, token_names: list[str], delta: Delta, values: NDArray[np.float32]
    ) -> None:
        """Put the graph's result for one input into its delta."""
        if self._classifier is None:
            normalise = pooling.normalise or self._retrieval.normalises
            delta.vector = packed(values[: pooling.dimensions], normalise=normalise)
        elif pooling.has_pairs:
            score = values[:1] if pooling.uses_activation else values[-1:]
            delta.vector = packed(score, normalise=False)
        else:
            outputs = self._classifier.outputs(values, uses_activation=pooling.uses_activation)
            delta.vector = packed(outputs, normalise=False)
            labels = self._classifier.best_labels(values)
            if token_names:
                delta.labelled_tokens = list(zip(token_names, labels, strict=True))
            else:
                [delta.label] = labels

    def _token_names(self, ids: list[int]) -> list[str]:
        """Return the name of each token that the model labels."""
        if self._retrieval.task != "token_classify":
            return []
        if self.tokenizer is None:
            return list(map(str, ids))
        return [self.tokenizer.fast.id_to_token(token) or "" for token in ids]

    def _passage(
        self, prompt: Prompt, of_text: Callable[[str], Passage], ignored: IgnoredFields
    ) -> Passage:
        if isinstance(prompt, str):
            return of_text(prompt)
        if not isinstance(prompt, Chat):
            return self._of_ids(prompt)
        if self.template is None:
            message = "only a classifier with a chat template takes messages; use input"
            raise RequestError(message, param="messages")
        rendered = self.template.render(prompt).text
        for name in self.template.ignored(prompt):
            ignored.add(name)
        return Passage((), self.template.guard.encode(rendered), ())

    def _passage_maker(
        self, pooling: Pooling, query: str | None, prefix: str
    ) -> Callable[[str], Passage]:
        """Return the function that tokenizes each text that has this query, which is read once."""
        plain = self._plain
        cased = str.lower if self._retrieval.lowercases else str
        if plain is None:
            return _refuse_text
        if query is None:
            return lambda text: plain.single(cased(prefix + text))
        if self._prompted:
            before, after = self._prompted.frame(query, pooling.instruction or prefix)
            return partial(self._prompted.pair, before, after)
        if pooling.instruction:
            raise RequestError("this model takes no instruction", param="instruction")
        query_ids = plain.ids(cased(prefix + query))
        return lambda text: plain.pair(query_ids, cased(text))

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

    def _of_ids(self, ids: Collection[int]) -> Passage:
        try:
            check_token_ids(ids, self._vocabulary, "input")
        except RequestError as error:
            raise RequestError(f"{error}{_OTHER_IDS}", param="input") from None
        return Passage((), [*ids], ())

    def _tokens_to_keep(self, passage: Passage, pooling: Pooling) -> int:
        """Return how many tokens of a passage's text are used, or refuse it."""
        param = "documents" if pooling.has_pairs else "input"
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
    fill: Callable[[Delta, NDArray[np.float32]], None]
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
            self.fill(self.delta, values)
            self.sink(self.delta)
