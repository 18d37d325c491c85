"""The integer matmul against float64, on activations with outliers as real ones have."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from backends.cpu.arena import Arena, address
from backends.cpu.kernels import dot, formats
from backends.cpu.kernels.activation_spans import outlier_count
from backends.cpu.kernels.activations import PackArguments, pack, packed_row_bytes
from backends.cpu.kernels.formats import FORMATS, QUANT_BLOCK, SPAN_VALUES
from backends.cpu.kernels.isa import ISAS, supported_isas
from backends.cpu.kernels.jit import Variant, compile_kernel
from backends.cpu.kernels.matmul import MatmulArguments, matmul
from backends.cpu.kernels.span_matmul import scratch_bytes, span_matmul
from backends.cpu.kernels.vector import I8, I32, Value, vector
from backends.cpu.kernels.winograd import largest_activation
from backends.cpu.precision import Precision
from backends.cpu.weights import WeightLoader
from backends.models.matrix import Matrix
from backends.weights.formats import KERNEL_FORMATS
from backends.weights.tensors import StoredTensor, decode
from tests.support.gguf_files import quantised_rows

# Three spans.
INPUTS, OUTPUTS = 768, 64
FORMS = [
    *((name, 8) for name in ("Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4", "Q2_K")),
    *((name, 8) for name in ("Q4_1", "IQ2_XS")),
    *((name, 16) for name in ("BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K")),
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
    return quantised_rows(values, name)


def weights_of(name):
    return decode(stored(name).view(np.uint8), name).astype(np.float64)


def with_outliers(size, count=4):
    """Each span has `count` outliers of either sign, in other places from row to row."""
    rng = np.random.default_rng(1)
    spans = rng.triangular(-1, 0, 1, (41 * INPUTS // SPAN_VALUES, SPAN_VALUES)).astype(np.float32)
    for span in spans:
        span[rng.choice(SPAN_VALUES, count, replace=False)] = size * rng.choice([-1, 1], count)
    return spans.reshape(-1, INPUTS)


def multiply(name, bits, rows, isa=None, compiler=compile_kernel, weights=None):
    isa = isa or supported_isas()[0]
    weights = stored(name) if weights is None else weights
    rows = np.ascontiguousarray(rows, np.float32)
    arena = Arena()
    tensor = StoredTensor(name, (OUTPUTS, rows.shape[1]), lambda: weights.view(np.uint8))
    with ThreadPoolExecutor(1) as pool:
        loader = WeightLoader(isa, Precision(bits), arena, pool)
        matrix = loader.matrix(Matrix("weights", (tensor,)))
        loader.wait()
    rowset = arena.keep(np.array([len(rows), 1, 0, 0, len(rows)], np.int64).tobytes())
    row_bytes = packed_row_bytes(matrix.layout, matrix.blocks)
    packed = arena.reserve(len(rows) * row_bytes)
    output = np.empty((len(rows), OUTPUTS), np.float32)
    zeros = arena.reserve(4 * OUTPUTS)
    packing = PackArguments(
        rowset, address(rows), rows.strides[0], 0, packed, row_bytes, matrix.blocks
    )
    product = MatmulArguments(
        rowset=rowset,
        weights=matrix.address,
        panels=matrix.panels,
        panel_bytes=matrix.panel_bytes,
        blocks=matrix.blocks,
        activations=packed,
        activation_row_bytes=row_bytes,
        bias=zeros,
        output=address(output),
        stride=output.strides[0],
        residual=zeros,
        residual_stride=0,
    )
    variant = Variant(isa, matrix.layout)
    scratch = arena.keep(b"\xff" * scratch_bytes(variant))
    for kernel, fields in ((pack, packing), (span_matmul if bits == 8 else matmul, product)):
        arguments = np.array(fields, np.int64)
        compiler(kernel, variant).ctypes(address(arguments), 0, 1, scratch)
    return output


def assert_errs_by_rounding(got, rows, weights, step):
    spread = step / 12**0.5 * np.linalg.norm(weights, axis=1)
    errors = (got - rows @ weights.T) / spread
    assert np.abs(errors).max() < 5
    assert errors.std() < 1.05


@each_form
@pytest.mark.parametrize("size", [1, 100])
def test_the_error_is_that_of_rounding_alone(name, bits, size):
    rows = with_outliers(size, outlier_count(FORMATS[name]))
    if bits == 8:
        # The outliers have no say in the step.
        step = 1 / largest_activation(FORMATS[name])
    elif FORMATS[name].has_short_weights:
        # Both sides are rounded, and a block's length bounds the step.
        step = 3 * size / dot.LARGEST_SHORT
    else:
        step = size / dot.LARGEST_SHORT
    assert_errs_by_rounding(multiply(name, bits, rows), rows, weights_of(name), step)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K"])
def test_huge_outliers_keep_fourteen_bits(name):
    rows = with_outliers(30_000, count=1)
    assert_errs_by_rounding(multiply(name, 8, rows), rows, weights_of(name), 30_000 / 2**14)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1"])
@pytest.mark.parametrize("inputs", [QUANT_BLOCK, SPAN_VALUES + 3 * QUANT_BLOCK])
def test_a_last_span_may_be_short(name, inputs):
    kept = np.ascontiguousarray(stored(name)[:, : stored(name).shape[1] * inputs // INPUTS])
    rows = with_outliers(1)[:, :inputs]
    # With fewer quads than outliers, none of those may lie past the end.
    rows[0, 4:] = 0
    got = multiply(name, 8, rows, weights=kept)
    assert_errs_by_rounding(
        got, rows, weights_of(name)[:, :inputs], 1 / largest_activation(FORMATS[name])
    )


@each_form
@pytest.mark.parametrize("outliers", [0, 16])
def test_the_largest_products_do_not_overflow(name, bits, outliers):
    # Nearly all of these weights have the largest code of their format, or the smallest.
    signs = np.where(np.random.default_rng(2).random((OUTPUTS, INPUTS)) < 0.02, -1, 1)
    signs[1::2] *= -1
    extreme = quantised_rows(signs.astype(np.float32), name)
    if name in ("Q4_K", "Q5_K", "Q6_K"):
        blocks = extreme.reshape(OUTPUTS, -1, KERNEL_FORMATS[name].block_bytes)
        for field in KERNEL_FORMATS[name].codes:
            blocks[0, :, field.start : field.end] = 0xFF
            blocks[1, :, field.start : field.end] = 0
    weights = decode(extreme.view(np.uint8), name).astype(np.float64)
    ones = np.ones((1, INPUTS))
    rows = np.vstack([ones, -ones, np.where(weights[:5] < 0, -1, 1)])
    rows[:, :outliers] *= 128
    # An overflow would be off by far more than every input's rounding together.
    most = 0.03 * np.abs(weights).sum(axis=1)
    errors = multiply(name, bits, rows, weights=extreme) - rows @ weights.T
    assert (np.abs(errors) <= most).all()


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


@pytest.mark.parametrize("name", ["BF16", "F16"])
@pytest.mark.parametrize("isa", [supported_isas()[0], ISAS["portable"]], ids=["best", "portable"])
def test_a_weight_that_is_not_finite_breaks_its_output_alone(name, isa):
    weights = stored(name).view(np.uint16).copy()
    infinity = 0x7F80 if name == "BF16" else 0x7C00
    weights[:4, 40] = [infinity, infinity | 0x8000, infinity | 1, infinity | 0x8041]
    got = multiply(name, 16, with_outliers(1)[:3], isa, weights=weights.view(np.uint8))
    assert not np.isfinite(got[:, :4]).any()
    assert np.isfinite(got[:, 4:]).all()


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
    [
        *((name, 8) for name in ("Q4_0", "Q4_K", "Q6_K", "IQ4_XS")),
        *((name, 16) for name in ("BF16", "Q8_0", "Q4_K", "IQ4_NL")),
    ],
)
def test_forms_for_other_processors_give_the_same_bits(monkeypatch, isa, name, bits):
    rows = with_outliers(10)
    expected = multiply(name, bits, rows)
    monkeypatch.setattr(dot, "_accumulated", spelled_out)
    # It names a register of the other processor.
    monkeypatch.setattr(Value, "pinned", lambda value: value)
    monkeypatch.setattr(formats, "look_up", looked_up_by_comparing)
    np.testing.assert_array_equal(multiply(name, bits, rows, ISAS[isa], compile_uncached), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_a_type_takes_little_more_memory_than_its_file(name):
    values = KERNEL_FORMATS[name].block_values
    size = KERNEL_FORMATS[name].block_bytes
    # Where a file has indices into a grid, each weight gets a code of its own.
    most = 1.5 if KERNEL_FORMATS[name].has_grid else 1.35
    assert FORMATS[name].column_bytes(256 // QUANT_BLOCK) <= most * size * 256 / values
