"""Drafts tokens with a second program, which keeps its keys in the served model's blocks.

So prefix caching, preemption and the cache on disk serve it too.
"""

from __future__ import annotations

from dataclasses import replace

from backends.cpu.decoder_program import DecoderProgram
from backends.cpu.hidden_states import HiddenStates
from backends.models.decoder import DraftHead
from backends.runtime.draft_graph import DraftKind
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice


class CpuDrafter:
    def __init__(self, kind: DraftKind, program: DecoderProgram, served: DecoderProgram) -> None:
        self._kind = kind
        self._program = program
        self._contexts: dict[SequenceContext, SequenceContext] = {}
        self._hidden: HiddenStates | None = None
        if kind is DraftKind.HEAD:
            inputs = program.inputs[DraftHead.INPUT]
            self._hidden = HiddenStates(served.hidden, inputs, program.hidden)

    def follow(self, step: list[Slice]) -> None:
        """Fill its part of the cache for the step that the served model has just run."""
        if self._kind is DraftKind.COPY:
            return
        if self._hidden:
            self._hidden.load_step(step)
        self._program.fill_cache(self._own_slices(step))

    def draft(self, step: list[Slice]) -> list[int]:
        if self._hidden:
            self._hidden.load_pass(step)
        results = self._program.run(self._own_slices(step))
        if self._hidden:
            self._hidden.keep_pass(step)
        # Where the logits are not finite there is no token, and any guess will do.
        return [max(tokens[0].id, 0) for tokens in results if isinstance(tokens, list)]

    def release(self, context: SequenceContext) -> None:
        if own := self._contexts.pop(context, None):
            self._program.release(own)
        if self._hidden:
            self._hidden.release(context)

    def close(self) -> None:
        self._program.close()

    def _own_slices(self, step: list[Slice]) -> list[Slice]:
        return [replace(slice_, context=self._own_context(slice_.context)) for slice_ in step]

    def _own_context(self, context: SequenceContext) -> SequenceContext:
        if context not in self._contexts:
            # Features of pictures fit the served model alone.
            media = None if self._kind is DraftKind.MODEL else context.media
            adapter = context.adapter if self._kind is DraftKind.COPY else None
            # With the same noise, the two models agree as often as their distributions allow.
            self._contexts[context] = replace(
                context,
                logprobs=None,
                probe_ids=(),
                allowed_tokens=None,
                media=media,
                adapter=adapter,
            )
        return self._contexts[context]
