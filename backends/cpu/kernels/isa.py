"""Instruction sets: vector widths, register tiles and the integer dot product of each."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from typing import Literal

import numba
from numba.core.codegen import get_host_cpu_features


@dataclass(frozen=True)
class Isa:
    """An instruction set, with the sizes of the tiles that fit its registers."""

    name: str
    features: frozenset[str]
    # The floats in a vector.
    lanes: int
    dot: Literal["vnni", "pmadd", "sdot", "portable"]
    # The width of a matmul's tile, in vectors. Its rows depend on the type of the activations.
    # They are measured on x86: one row too many spills registers, which can halve the speed.
    panel_vectors: int
    float_rows: int
    byte_rows: int
    short_rows: int
    # Attention's tile: its queries, and the pages or vectors of dimensions that they take at once.
    attention_rows: int
    attention_vectors: int
    # Of an integer tile that is its group's only one. Spilling costs less than unpacking twice.
    lone_tile_rows: int = 0
    # Whether half of the vector pipes can add and not multiply, as in AMD's Zen.
    has_adding_pipes: bool = False

    @property
    def panel_width(self) -> int:
        return self.lanes * self.panel_vectors

    @property
    def converts_halves(self) -> bool:
        return self.dot != "portable"


_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512vl"}
# Only AMD has SSE4a.
_AVX512_AMD = _AVX512 | {"avx512vnni", "sse4a"}

_WIDE = Isa(
    "avx512",
    _AVX512,
    lanes=16,
    dot="pmadd",
    panel_vectors=2,
    float_rows=12,
    byte_rows=6,
    short_rows=6,
    attention_rows=6,
    attention_vectors=4,
    lone_tile_rows=8,
)
_NARROW = Isa(
    "avx2",
    _AVX2,
    lanes=8,
    dot="pmadd",
    panel_vectors=2,
    float_rows=5,
    byte_rows=6,
    short_rows=4,
    attention_rows=6,
    attention_vectors=1,
    lone_tile_rows=8,
)
_NEON = Isa(
    "neon-dotprod",
    frozenset({"neon", "dotprod"}),
    lanes=4,
    dot="sdot",
    panel_vectors=4,
    float_rows=4,
    byte_rows=3,
    short_rows=2,
    attention_rows=6,
    attention_vectors=1,
)

BEST_FIRST = (
    replace(_WIDE, name="avx512-amd", features=_AVX512_AMD, dot="vnni", has_adding_pipes=True),
    replace(_WIDE, name="avx512-vnni", features=_AVX512 | {"avx512vnni"}, dot="vnni"),
    _WIDE,
    replace(
        _NARROW,
        name="avx-vnni",
        features=_AVX2 | {"avxvnni"},
        dot="vnni",
        byte_rows=4,
        lone_tile_rows=0,
    ),
    _NARROW,
    _NEON,
    replace(
        _NEON,
        name="portable",
        features=frozenset(),
        dot="portable",
        float_rows=3,
        byte_rows=2,
        attention_rows=3,
    ),
)
ISAS = {isa.name: isa for isa in BEST_FIRST}


def processor_features() -> set[str]:
    """Return the features of the processor that numba compiles for."""
    features = numba.config.CPU_FEATURES
    if features is None:
        # LLVM knows Apple's processors by name, and lists few of their features or none.
        is_apple = (platform.system(), platform.machine()) == ("Darwin", "arm64")
        features = "+neon,+dotprod" if is_apple else get_host_cpu_features()
    return {feature[1:] for feature in features.split(",") if feature.startswith("+")}


def lacks_fma() -> bool:
    """Return whether this is an old x86, which rounds each product and so has its own bits."""
    return platform.machine() == "x86_64" and "fma" not in processor_features()


def supported_isas() -> list[Isa]:
    """Return the instruction sets that this processor has, best first."""
    present = processor_features()
    return [isa for isa in BEST_FIRST if isa.features <= present]
