"""Turns questions about one input into a sequence for each, which is read and never continued."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from backends.chat.templates.template import ChatTemplate
from backends.contract.errors import ContextLengthError, GenerationError, RequestError
from backends.contract.output import Delta, Usage
from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.contract.sender import Allowance
from backends.contract.vectors import packed
from backends.local.choice import Sink, error_for_client
from backends.local.decision_prompts import ChatPrompts, DecisionPrompts, OwnPrompts
from backends.local.labels import LabelledQuestion, Labeller
from backends.local.prompts import EncodedPrompt, PromptPreparer
from backends.models.decision_settings import DecisionSettings
from backends.runtime.probabilities import softmax
from backends.runtime.sequence_context import SequenceContext
from backends.vision.features import Media
from backends.weights.lora.factors import PackedAdapter, with_digest
from scheduler.cache.forks import mark_forks
from scheduler.config import BLOCK_SIZE
from scheduler.sequence import Finish, Sequence
from scheduler.step import Pooled, Token

EncodeMedia: TypeAlias = Callable[[EncodedPrompt], Media]
# A runner gives logits only with a token, so the likeliest is drawn and dropped.
_GREEDY = SamplingParams(temperature=0)
# A token in a sequence's array, with its share of a block's hash.
_BYTES_PER_SHARED_TOKEN = 5


class DecisionBuilder:
    """Builds the sequences of decisions. `shares_prefixes` says whether there is a prefix cache."""

    def __init__(
        self,
        template: ChatTemplate,
        preparer: PromptPreparer,
        settings: DecisionSettings,
        *,
        vocabulary: int,
        context_length: int,
        shares_prefixes: bool,
    ) -> None:
        self._settings = settings
        self._context_length = context_length
        self._shares_prefixes = shares_prefixes
        self._labeller = Labeller(template.tokenizer, vocabulary, settings)
        self._writer: OwnPrompts | ChatPrompts
        if settings.template:
            self._writer = OwnPrompts(template, settings.template)
        else:
            self._writer = ChatPrompts(template, preparer)

    def sequences(
        self,
        request: GenerationRequest,
        chat: Chat,
        adapter: PackedAdapter | None,
        encode_media: EncodeMedia,
        sink: Sink,
        raise_if_cancelled: Callable[[], None],
    ) -> list[Sequence]:
        """Return a sequence for each question about the chat, whose one delta will go to `sink`."""
        decision = request.decision
        assert decision is not None
        if self._settings.obstacle:
            raise RequestError(f"this model cannot answer questions: {self._settings.obstacle}")
        questions = list(map(self._labeller.labelled, decision.questions))
        prompts = self._writer.prompts(chat, decision, raise_if_cancelled)
        sender = request.sender
        endings = self._endings(prompts, questions, sender.allowance, raise_if_cancelled)
        media = self._media(prompts, endings, encode_media) if prompts.tiles else None
        features = media.features if media else ()

        sequences = []
        deltas = []
        for index, (labelled, ending) in enumerate(zip(questions, endings, strict=True)):
            delta = Delta(index, finish_reason="stop", usage=Usage())
            temperature = self._settings.temperatures.get(labelled.question.kind, 1.0)
            sequence = Sequence(
                prompts.shared + ending,
                max_tokens=1,
                listener=_AnswerListener(delta, temperature, sink),
                context=SequenceContext(
                    _GREEDY, 0, logprobs=0, probe_ids=labelled.ids, media=media, adapter=adapter
                ),
                tenant=sender.tenant,
                request_id=sender.request_id,
                salt=with_digest(request.cache_scope, adapter),
                media_hashes=[(tile.positions[0], tile.digest) for tile in features],
                whole_runs=media.whole_runs if media else (),
            )
            sequences.append(sequence)
            deltas.append(delta)
        mark_forks(sequences, BLOCK_SIZE)
        # As with any `n`, the first choice tells the prompt's usage.
        deltas[0].usage = Usage(self._tokens_to_compute(sequences))
        return sequences

    def _endings(
        self,
        prompts: DecisionPrompts,
        questions: list[LabelledQuestion],
        allowance: Allowance,
        raise_if_cancelled: Callable[[], None],
    ) -> list[array[int]]:
        """Tokenize each question, and count what its sequence will hold."""
        shared = len(prompts.shared)
        allowance.hold_tokens(shared * (1 if self._shares_prefixes else len(questions)))
        allowance.hold(shared * len(questions) * _BYTES_PER_SHARED_TOKEN)
        endings = []
        for labelled in questions:
            raise_if_cancelled()
            ending = array("i", prompts.ending(labelled))
            self._check_length(shared + len(ending), f"the question {labelled.question.name!r:.60}")
            allowance.hold_tokens(len(ending))
            allowance.hold_values(len(labelled.ids))
            endings.append(ending)
        return endings

    def _media(
        self, prompts: DecisionPrompts, endings: list[array[int]], encode_media: EncodeMedia
    ) -> Media:
        """Encode the pictures once. The positions of the longest prompt serve all."""
        longest = prompts.shared + max(endings, key=len)
        media = encode_media(EncodedPrompt(longest, tiles=prompts.tiles))
        if media.features[-1].positions[-1] >= len(prompts.shared):
            raise RequestError("this model's chat template puts pictures after the question")
        self._check_length(len(longest) + max(0, media.position_offset), "the longest question")
        return media

    def _check_length(self, length: int, question: str) -> None:
        if not length:
            raise RequestError(f"the model's template gives no prompt for {question}")
        if length >= self._context_length:
            detail = f"the input, {question} and its answer need {length + 1}"
            raise ContextLengthError(self._context_length, detail, "questions")

    def _tokens_to_compute(self, sequences: list[Sequence]) -> int:
        total = sum(sequence.prompt_length for sequence in sequences)
        if not self._shares_prefixes:
            return total
        return total - sum(sequence.fork.position for sequence in sequences[1:] if sequence.fork)


@dataclass
class _AnswerListener:
    """The listener of one question's sequence. It fills in the question's delta, and sends it."""

    delta: Delta
    temperature: float
    sink: Sink
    created: float = field(default_factory=time.perf_counter)

    def on_admitted(self, cached_tokens: int) -> None:
        usage = self.delta.usage
        assert usage is not None
        usage.cached_tokens = min(cached_tokens, usage.prompt_tokens)
        usage.queue_seconds = time.perf_counter() - self.created

    def on_prompt_scores(self, tokens: list[Token]) -> None:
        """Do nothing: no scores are asked for."""

    def on_pooled(self, pooled: Pooled) -> None:
        """Do nothing: a model that generates pools nothing."""

    def on_token(self, token: Token) -> bool:
        logprobs = np.array([logprob for _, logprob in token.probed])
        if token.id < 0 or not np.isfinite(logprobs).all():
            raise GenerationError("the model's logits are not finite")
        self.delta.vector = packed(softmax(logprobs, self.temperature), normalise=False)
        return True

    def on_finish(self, reason: Finish, error: Exception | None) -> None:
        if error is not None:
            self.sink(error_for_client(error))
        elif reason is not Finish.ABORT:
            self.sink(self.delta)
