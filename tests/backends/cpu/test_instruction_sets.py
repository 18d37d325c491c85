"""Every instruction set's code compiles for its processor."""

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from backends.cpu.kernels import (
    activations,
    elementwise,
    low_rank,
    matmul,
    recurrence,
    repack,
    rope,
    rowwise,
    scans,
    span_matmul,
)
from backends.cpu.kernels import attention_stages as stages
from backends.cpu.kernels.formats import FORMATS
from backends.cpu.kernels.isa import ISAS
from backends.cpu.kernels.jit import Variant, define
from tests.support.marks import slow

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = [
    ("avx512-vnni", X86, "icelake-server", "vpdpbusd vpdpwssds"),
    ("neon-dotprod", ARM, "neoverse-n1", "sdot"),
]
MORE_TARGETS = [
    ("avx512-amd", X86, "znver4", "vpdpbusd vpaddb"),
    ("avx512", X86, "skylake-avx512", "vpmaddubsw vpmaddwd"),
    ("avx-vnni", X86, "alderlake", "vpdpbusd vpdpwssds"),
    ("avx2", X86, "haswell", "vpmaddubsw vpmaddwd"),
    ("portable", ARM, "cortex-a72", "fmla smlal"),
    ("portable", X86, "x86-64", "mulps"),
]


@pytest.mark.parametrize(
    ("name", "triple", "processor", "instructions"), [*TARGETS, *slow(*MORE_TARGETS)]
)
def test_micro_kernels_compile_to_self_contained_code(name, triple, processor, instructions):
    module = ir.Module()
    module.triple = triple
    for layout in ("F16", "Q8_0", "Q5_K", "IQ4_XS"):
        kernels = [activations.pack_row, rowwise.widen_column, repack.repack_columns]
        if FORMATS[layout].activation_bits == 8:
            kernels += [span_matmul.add_packed_span, span_matmul.add_unpacked_span]
            kernels += [span_matmul.unpack_span, span_matmul.write_sums]
        else:
            kernels += [matmul.multiply_tile, matmul.multiply_row]
        for kernel in kernels:
            define(kernel.emit, Variant(ISAS[name], FORMATS[layout]), module)
    shared = [stages.start_query, stages.score_chunk, stages.weigh_chunk, stages.mix_chunk]
    shared += [stages.merge_summaries, rope.write_page]
    for kernel in (
        *shared,
        rowwise.layer_norm_row,
        scans.next_vector_above,
        recurrence.prepare_token,
        low_rank.shrink_ranks,
        low_rank.expand_tiles,
    ):
        define(kernel.emit, Variant(ISAS[name], head_dim=64), module)
    for kernel in shared:
        define(kernel.emit, Variant(ISAS[name], head_dim=80, cache_bits=8), module)
    for function in elementwise.FUNCTIONS:
        define(elementwise.combine_values.emit, Variant(ISAS[name], function=function), module)
    for kernel in (recurrence.convolve_row, recurrence.update_strip):
        define(kernel.emit, Variant(ISAS[name], head_dim=64, taps=4, strip_width=32), module)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=1)
    lines = machine.emit_assembly(llvm.parse_assembly(str(module))).splitlines()
    mnemonics = {line.replace("{vex}", "").split()[0] for line in lines if line.strip()}
    assert set(instructions.split()) <= mnemonics
    # A call would go to a helper library that the process may not have.
    assert not mnemonics & {"callq", "bl"}
