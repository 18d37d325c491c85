"""The integer matmul against float64, on activations with outliers as real ones have."""

import functools
from concurrent.futures import ThreadPoolExecutor

import gguf
import numba
import numpy as np
import pytest

from backends.cpu.arena import Arena, address
from backends.cpu.kernels import dot, formats, many_tiles
from backends.cpu.kernels.activation_blocks import activation_bytes
from backends.cpu.kernels.activations import PackArguments, pack
from backends.cpu.kernels.formats import FORMATS, QUANT_BLOCK
from backends.cpu.kernels.isa import ISAS, supported_isas
from backends.cpu.kernels.jit import Variant, compile_kernel
from backends.cpu.kernels.matmul import MatmulArguments, matmul
from backends.cpu.kernels.vector import I8, I32, vector
from backends.cpu.precision import Precision
from backends.cpu.weights import WeightLoader
from backends.models.matrix import Matrix
from backends.weights.formats import KERNEL_FORMATS
from backends.weights.tensors import StoredTensor
from tests.support.gguf_files import Type, stored_rows

# Enough for several chunks of unpacked weights, the last of them short.
INPUTS, OUTPUTS = 768, 64
FORMS = [
    *((name, 8) for name in ("Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4", "Q2_K")),
    *((name, 16) for name in ("Q8_0", "Q4_0", "Q4_K", "Q6_K")),
]
# Each form is a kernel to compile, so those that are made of the same parts can wait.
FORMS += [
    pytest.param(name, bits, marks=pytest.mark.slow)
    for name, layout in FORMATS.items()
    for bits in (8, 16)
    if layout.activation_bits <= bits and (name, bits) not in FORMS
]
each_form = pytest.mark.parametrize(("name", "bits"), FORMS)


@functools.cache
def stored(name):
    values = np.random.default_rng(0).normal(size=(OUTPUTS, INPUTS)).astype(np.float32)
    return stored_rows(values, Type[name])


def weights_of(name):
    return gguf.dequantize(stored(name), Type[name]).astype(np.float64)


def with_outliers(size):
    """Each place in a block holds the outlier in some row, with either sign."""
    rng, rows = np.random.default_rng(1), np.arange(QUANT_BLOCK + 9)
    values = rng.uniform(-1, 1, (len(rows), INPUTS // QUANT_BLOCK, QUANT_BLOCK)).astype(np.float32)
    values[rows, :, rows % QUANT_BLOCK] = size * rng.choice([-1, 1], values.shape[:2])
    return values.reshape(len(rows), INPUTS)


def multiply(name, bits, rows, isa=None, compiler=compile_kernel):
    isa, arena = isa or supported_isas()[0], Arena()
    tensor = StoredTensor(name, (OUTPUTS, INPUTS), lambda: stored(name))
    with ThreadPoolExecutor(1) as pool:
        matrix = WeightLoader(isa, Precision(bits), arena, pool).matrix(
            Matrix("weights", (tensor,))
        )
    table = np.array([len(rows), 1, 0, 0, len(rows)], np.int64)
    packed = arena.reserve(len(rows) * matrix.blocks * activation_bytes(matrix.layout))
    output, zeros = np.empty((len(rows), OUTPUTS), np.float32), arena.reserve(4 * OUTPUTS)
    weights = matrix.address, matrix.panels, matrix.panel_bytes, matrix.blocks
    result = address(output), 4 * OUTPUTS
    variant = Variant(isa, matrix.layout)
    scratch = arena.reserve(many_tiles.scratch_bytes(variant))
    for kernel, fields in (
        (pack, PackArguments(address(table), address(rows), 4 * INPUTS, 0, packed, matrix.blocks)),
        (matmul, MatmulArguments(address(table), *weights, packed, zeros, *result, zeros, 0)),
    ):
        arguments = np.array(fields, np.int64)
        compiler(kernel, variant).ctypes(address(arguments), 0, 1, scratch)
    return output


@each_form
@pytest.mark.parametrize("size", [1, 300])
def test_the_error_is_that_of_rounding_alone(name, bits, size):
    rows, weights = with_outliers(size), weights_of(name)
    # At 8 bits the outlier has no say in the step.
    step = 1 / dot.LARGEST_BYTE if bits == 8 else size / dot.LARGEST_SHORT
    spread = step / 12**0.5 * np.linalg.norm(weights, axis=1)
    errors = (multiply(name, bits, rows) - rows @ weights.T) / spread
    assert np.abs(errors).max() < 5
    assert errors.std() < 1.05


@each_form
def test_the_largest_products_do_not_overflow(name, bits):
    weights = weights_of(name)
    ones = np.ones((1, INPUTS))
    rows = np.vstack([ones, -ones, np.where(weights[:5] < 0, -1, 1)]).astype(np.float32)
    np.testing.assert_allclose(multiply(name, bits, rows), rows @ weights.T, atol=2e-3)


@each_form
def test_a_broken_row_stays_broken_and_spares_its_neighbours(name, bits):
    rows = with_outliers(10)[:5]
    rows[4] = 0
    before = multiply(name, bits, rows)
    rows[1, 7], rows[2, 100] = np.nan, np.inf
    after = multiply(name, bits, rows)
    assert not np.isfinite(after[1:3]).any()
    np.testing.assert_array_equal(after[[0, 3]], before[[0, 3]])
    assert not after[4].any()


@each_form
def test_a_row_has_the_same_bits_in_a_tile_of_any_height(name, bits):
    rows = with_outliers(10)
    together = multiply(name, bits, rows)
    for count in range(1, len(rows)):
        np.testing.assert_array_equal(multiply(name, bits, rows[:count]), together[:count])


def spelled_out(instruction, sums, columns, activations):
    """vpdpbusd, vpdpwssds and sdot as their manuals define them, in plain vector code."""
    widen = "zext" if "vpdpbusd" in instruction else "sext"
    results = []
    for total, column in zip(sums, columns, strict=True):
        products = column.convert(widen, I32) * activations.convert("sext", I32)
        in_lane = products.lanes // total.lanes
        for first in range(in_lane):
            total = total + products.pick(range(first, products.lanes, in_lane))
        results.append(total)
    return results


def looked_up_by_comparing(table, quad):
    indices = quad.view(vector(I8, 2 * quad.lanes))
    found = indices.match(0)
    for index, entry in enumerate(table):
        found = indices.match(entry).where(indices.compare("==", index), found)
    return found.view(quad.type)


def compile_uncached(kernel, variant):
    return numba.cfunc("void(int64, int64, int64, int64)", error_model="numpy")(kernel(variant))


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["avx512-vnni", "avx-vnni", "neon-dotprod"])
@pytest.mark.parametrize(
    ("name", "bits"),
    [("Q4_0", 8), ("Q6_K", 8), ("IQ4_XS", 8), ("Q8_0", 16), ("Q4_K", 16), ("IQ4_NL", 16)],
)
def test_forms_for_other_processors_give_the_same_bits(monkeypatch, isa, name, bits):
    rows = with_outliers(10)
    expected = multiply(name, bits, rows)
    monkeypatch.setattr(dot, "_accumulated", spelled_out)
    monkeypatch.setattr(formats, "look_up", looked_up_by_comparing)
    np.testing.assert_array_equal(multiply(name, bits, rows, ISAS[isa], compile_uncached), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_a_type_takes_little_more_memory_than_its_file(name):
    values = KERNEL_FORMATS[name].block_values
    size = KERNEL_FORMATS[name].block_bytes
    assert FORMATS[name].column_bytes(256 // QUANT_BLOCK) <= 1.35 * size * 256 / values
