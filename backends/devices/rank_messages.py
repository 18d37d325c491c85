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
    """In place of its context, a slice holds that context's key."""

    slices: list[Slice]
    new_contexts: dict[int, SequenceContext]
    allowed_tokens: dict[int, Any]


class StepPacker:
    """Both ends keep the contexts of the last step, and no others."""

    def __init__(self) -> None:
        self._sent: dict[int, SequenceContext] = {}

    def pack(self, step: list[Slice]) -> PackedStep:
        contexts: dict[int, SequenceContext] = {id(piece.context): piece.context for piece in step}
        allowed = {
            id(piece.context): piece.context.allowed_tokens()
            for piece in step
            if piece.context.allowed_tokens and piece.logits_end > piece.sample_from
        }
        new = {
            key: replace(context, allowed_tokens=None)
            for key, context in contexts.items()
            if key not in self._sent
        }
        self._sent = contexts
        return PackedStep([replace(each, context=id(each.context)) for each in step], new, allowed)

    def forget(self, context: SequenceContext) -> None:
        self._sent.pop(id(context), None)


class StepUnpacker:
    def __init__(self, release: Callable[[SequenceContext], None], *, samples: bool) -> None:
        self._release, self._samples = release, samples
        self._contexts: dict[int, SequenceContext] = {}

    def unpack(self, packed: PackedStep) -> list[Slice]:
        known = self._contexts | packed.new_contexts
        current = {piece.context: known[piece.context] for piece in packed.slices}
        for context in {*self._contexts.values()} - {*current.values()}:
            self._release(context)
        self._contexts = current
        for piece in packed.slices:
            bits, piece.context = packed.allowed_tokens.get(piece.context), known[piece.context]
            piece.context.allowed_tokens = lambda bits=bits: bits
            if not self._samples:
                piece.logits_from = piece.logits_end
        return packed.slices
