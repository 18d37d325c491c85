"""What the server and its ranks say to each other. A recipe crosses once, not in every step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from backends.contract.sampling import Recipe
from backends.models.config import DecoderConfig
from backends.runtime.options import LocalOptions
from scheduler.step import Slice


@dataclass(frozen=True)
class Assignment:
    rank: int
    device: str
    meeting_file: str
    config: DecoderConfig
    options: LocalOptions


@dataclass(frozen=True)
class Failure:
    cause: str


@dataclass(frozen=True)
class PackedStep:
    """A slice's context is the key of its recipe."""

    slices: list[Slice]
    new_recipes: dict[int, Recipe]
    allowed_tokens: dict[int, Any]


class StepPacker:
    """Both ends keep the recipes of the last step, and no others."""

    def __init__(self) -> None:
        self._sent: dict[int, Recipe] = {}

    def pack(self, step: list[Slice]) -> PackedStep:
        recipes: dict[int, Recipe] = {id(piece.context): piece.context for piece in step}
        allowed = {
            id(piece.context): piece.context.allowed_tokens()
            for piece in step
            if piece.context.allowed_tokens and piece.logits_end > piece.sample_from
        }
        new = {
            key: replace(recipe, allowed_tokens=None, runner_state={})
            for key, recipe in recipes.items()
            if key not in self._sent
        }
        self._sent = recipes
        return PackedStep([replace(each, context=id(each.context)) for each in step], new, allowed)


class StepUnpacker:
    def __init__(self, *, samples: bool) -> None:
        self._samples = samples
        self._recipes: dict[int, Recipe] = {}

    def unpack(self, packed: PackedStep) -> list[Slice]:
        known = self._recipes | packed.new_recipes
        self._recipes = {piece.context: known[piece.context] for piece in packed.slices}
        for piece in packed.slices:
            bits, piece.context = packed.allowed_tokens.get(piece.context), known[piece.context]
            piece.context.allowed_tokens = lambda bits=bits: bits
            if not self._samples:
                piece.logits_from = piece.logits_end
        return packed.slices
