"""Writes a receipt for each choice of a local model's request."""

from __future__ import annotations

from array import array
from collections import defaultdict
from dataclasses import replace
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.receipt import HASH_DIGITS, Receipt, present_date, starts_of
from backends.contract.request import Chat, GenerationRequest, Prompt, new_seed
from backends.contract.sampling import NEUTRAL, TUNING_FIELDS
from backends.local.choice import Sink
from backends.runtime.sequence_context import SequenceContext
from scheduler.sequence import Sequence

if TYPE_CHECKING:
    from backends.local.model import LocalModel


class ReceiptWriter:
    """Hashes a request's deltas as they pass, and puts a receipt on each choice's last.

    Its `request` is the one to run: there, neither the seed nor the date is left to chance.
    """

    def __init__(self, model: LocalModel, request: GenerationRequest) -> None:
        self._model = model
        template = model.builder.template
        has_chats = any(isinstance(prompt, Chat) for prompt in request.prompts)
        self._date = None
        if has_chats and template and template.reads_clock:
            self._date = request.date or present_date()
            request = replace(request, prompts=list(map(self._dated, request.prompts)))
        if request.fallback_seed is None:
            request = replace(request, fallback_seed=new_seed())
        self.request = request
        # Each question of a decision has a prompt of its own.
        self._choices_per_prompt = 1 if request.decision else request.n
        # For each prompt, its receipt as far as that is known before the reply.
        self._drafts: list[Receipt] = []
        self._replies = defaultdict[int, Any](sha256)

    def note_sequences(self, sequences: list[Sequence]) -> None:
        """Describe the prompts of the request's sequences, before any is submitted."""
        request = self.request
        for index, sequence in enumerate(sequences[:: self._choices_per_prompt]):
            prompt = sha256(sequence.tokens[: sequence.prompt_length])
            for _, digest in sequence.media_hashes:
                prompt.update(digest)
            draft = Receipt("", prompt.hexdigest()[:HASH_DIGITS], "", date=self._date)
            if not (request.pooling or request.decision):
                draft = self._with_sampling(draft, index, sequence.context)
            self._drafts.append(draft)

    def note_recording(self) -> None:
        """Describe the request's transcription. It hashes the whole file."""
        request = self.request
        assert request.transcription is not None
        prompt = sha256(request.transcription.audio)
        prompt.update(str(request.prompts[0]).encode(errors="replace"))
        temperature = request.sampling.temperature or 0.0
        seed = request.seed_of(0) if temperature else request.sampling.seed
        settings = {"temperature": temperature}
        self._drafts = [Receipt("", prompt.hexdigest()[:HASH_DIGITS], "", {}, settings, seed)]

    def stamping(self, sink: Sink) -> Sink:
        def stamp_and_pass_on(event: Delta | RequestError) -> None:
            sink(self.stamped(event) if isinstance(event, Delta) else event)

        return stamp_and_pass_on

    def stamped(self, delta: Delta) -> Delta:
        reply = self._replies[delta.index]
        reply.update(_output_of(delta))
        if delta.finish_reason:
            model = self._model
            # Only now, since a CPU may have taken over from a GPU.
            delta.receipt = replace(
                self._drafts[delta.index // self._choices_per_prompt],
                identity=model.identity,
                parts=starts_of(model.identity_parts),
                revision=model.core.revision,
                reply=self._replies.pop(delta.index).hexdigest()[:HASH_DIGITS],
            )
        return delta

    def _dated(self, prompt: Prompt) -> Prompt:
        return replace(prompt, date=self._date) if isinstance(prompt, Chat) else prompt

    def _with_sampling(self, draft: Receipt, index: int, context: SequenceContext) -> Receipt:
        params = context.params
        values = {name: getattr(params, name) for name in TUNING_FIELDS}
        idle = {name for name in values if values[name] in (None, getattr(NEUTRAL, name))}
        settings = {name: value for name, value in values.items() if name not in idle}
        prompt = self.request.prompts[index]
        # The seed also decides the ids of tool calls.
        has_tools = isinstance(prompt, Chat) and prompt.tools is not None
        is_random = context.inverse_temperature or params.xtc_probability or has_tools
        seed = replace(self.request, sampling=params).seed_of(index) if is_random else None
        return replace(draft, settings={"temperature": 1.0} | settings, seed=seed)


def _output_of(delta: Delta) -> bytes:
    if delta.speech:
        return delta.text.encode(errors="replace")
    return delta.vector or array("i", [token.id for token in delta.tokens]).tobytes()
