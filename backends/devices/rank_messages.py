"""What the server and its ranks say to each other. A context crosses once, not in every step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice


@dataclass(frozen=True)
class Assignment:
    """The first message to a rank: what it is to load."""

    rank: int
    device: str
    meeting_file: str
    options: LocalOptions
    # What the server's other models leave to all the ranks.
    memory_limit: int


@dataclass(frozen=True)
class Failure:
    cause: str


@dataclass(frozen=True)
class PackedStep:
    """A step in which each slice holds a key in the place of its context."""

    slices: list[Slice]
    new_contexts: dict[int, SequenceContext]
    # The grammars' masks for this step: by key, one for each token that is sampled.
    allowed_tokens: dict[int, list[Any]]


class StepPacker:
    """Prepares steps for pickling. Both ends keep the contexts of the last step, and no others."""

    def __init__(self) -> None:
        self._sent: dict[int, SequenceContext] = {}

    def pack(self, step: list[Slice]) -> PackedStep:
        packed = PackedStep(slices=[], new_contexts={}, allowed_tokens={})
        contexts = {}
        for slice_ in step:
            context: SequenceContext = slice_.context
            key = id(context)
            contexts[key] = context
            packed.slices.append(replace(slice_, context=key))
            if key not in self._sent:
                packed.new_contexts[key] = replace(context, allowed_tokens=None)
            if context.allowed_tokens:
                sampled = range(slice_.logits_end - slice_.sample_from)
                packed.allowed_tokens[key] = list(map(context.allowed_tokens, sampled))
        self._sent = contexts
        return packed

    def forget(self, context: SequenceContext) -> None:
        self._sent.pop(id(context), None)


class StepUnpacker:
    """Turns packed steps back into slices, in a rank's process."""

    def __init__(self, release: Callable[[SequenceContext], None], *, samples: bool) -> None:
        """Only the rank that `samples` computes logits."""
        self._release = release
        self._samples = samples
        self._contexts: dict[int, SequenceContext] = {}

    def unpack(self, packed: PackedStep) -> list[Slice]:
        known = self._contexts | packed.new_contexts
        current = {slice_.context: known[slice_.context] for slice_ in packed.slices}
        for context in set(self._contexts.values()) - set(current.values()):
            self._release(context)
        self._contexts = current
        for slice_ in packed.slices:
            key = slice_.context
            masks = packed.allowed_tokens.get(key)
            slice_.context = current[key]
            slice_.context.allowed_tokens = None if masks is None else masks.__getitem__
            if not self._samples:
                slice_.logits_from = slice_.logits_end
        return packed.slices
