"""Instruction sets: vector widths, register tiles and the integer dot product of each."""

from __future__ import annotations

import platform
from dataclasses import dataclass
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

BEST_FIRST = (
    Isa("avx512-amd", _AVX512_AMD, 16, "vnni", 2, 12, 6, 6, 6, 4, 8, has_adding_pipes=True),
    Isa("avx512-vnni", _AVX512 | {"avx512vnni"}, 16, "vnni", 2, 12, 6, 6, 6, 4, 8),
    Isa("avx512", _AVX512, 16, "pmadd", 2, 12, 6, 6, 6, 4, 8),
    Isa("avx-vnni", _AVX2 | {"avxvnni"}, 8, "vnni", 2, 5, 4, 4, 6, 1),
    Isa("avx2", _AVX2, 8, "pmadd", 2, 5, 6, 4, 6, 1, 8),
    Isa("neon-dotprod", frozenset({"neon", "dotprod"}), 4, "sdot", 4, 4, 3, 2, 6, 1),
    Isa("portable", frozenset(), 4, "portable", 4, 3, 2, 2, 3, 1),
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
