"""Kernels that work on one row at a time: embeddings, norms and copies."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.batch import ROW_BYTES, Row
from backends.cpu.kernels.formats import BLOCK, BlockReader, WeightFormat
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import float32s, int64s, read, share
from backends.cpu.kernels.rowset import row_count
from backends.cpu.kernels.vector import (
    F32,
    I8,
    I32,
    ROW_LANES,
    Emitter,
    Float,
    Int,
    Pointer,
    Variable,
    vector,
)


def _widen_block(reader: BlockReader, layout: WeightFormat, output: Pointer) -> None:
    if not layout.is_integer:
        for index in range(BLOCK):
            (output + 4 * index).store(reader.floats(index))
        return
    zero_point = layout.stored_zero_point(output.e.isa)
    for quad in range(BLOCK // 4):
        stored = reader.quad(quad).view(vector(I8, 4))
        integers = stored.convert("zext" if zero_point else "sext", I32) - zero_point
        scale = reader.scale(part := quad * 4 * layout.scales_per_block // BLOCK).lane(0)
        values = integers.convert("sitofp", F32) * scale
        if layout.has_minimum:
            values = values - reader.minimum(part).lane(0)
        (output + 16 * quad).store(values)


@microkernel
def widen_column(
    e: Emitter, variant: Variant, panel: Pointer, column: Int, blocks: Int, output: Pointer
) -> None:
    layout = variant.layout
    with e.loop(0, blocks) as index:
        reader = BlockReader(layout, *layout.block_at(panel, index), column, 1)
        _widen_block(reader, layout, output + index * (4 * BLOCK))


class EmbedArguments(NamedTuple):
    rowset: int
    indices: int  # The address of one field of the first row's record.
    weights: int
    panel_bytes: int
    blocks: int
    output: int
    stride: int


def embed(variant: Variant) -> Kernel:
    """Reads the matmul's panels, so that tied embeddings are held once."""
    tag, width = str(variant), variant.isa.panel_width

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(EmbedArguments, arguments)
        start, stop = share(row_count(a.rowset), task, tasks)
        for row in range(start, stop):
            token = int64s(a.indices + row * ROW_BYTES)[0]
            panel = a.weights + token // width * a.panel_bytes
            widen_column(tag, panel, token % width, a.blocks, a.output + row * a.stride)

    return kernel


class FeatureArguments(NamedTuple):
    rowset: int
    rows: int
    level: int
    target: int
    stride: int
    width: int


def apply_features(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(FeatureArguments, arguments)
        for row in range(row_count(a.rowset)):
            features = read(Row, a.rows + row * ROW_BYTES).features
            source = float32s(features + 4 * a.level * a.width)
            target = float32s(a.target + row * a.stride)
            for index in range(a.width if features else 0):
                target[index] = target[index] + source[index] if a.level else source[index]

    return kernel


def inverse_rms(sum_of_squares: Float, count: Float | int, epsilon: Float) -> Float:
    return epsilon.match(1.0) / (sum_of_squares / count + epsilon).apply("sqrt")


@microkernel
def normalise_row(
    e: Emitter,
    variant: Variant,
    source: Pointer,
    weight: Pointer,
    output: Pointer,
    width: Int,
    stride: Int,
    epsilon: Float,
) -> None:
    squares = Variable(e.floats(0.0))
    with e.loop(0, width * 4, 4 * ROW_LANES) as at:
        values = (source + at).load(F32, ROW_LANES)
        squares.add_product(values, values)
    factor = inverse_rms(squares.get().total(), width.convert("sitofp", F32), epsilon)
    with e.loop(0, stride, 4 * ROW_LANES) as at:
        scaled = (source + at).load(F32, ROW_LANES) * factor
        (output + at).store(scaled * (weight + at).load(F32, ROW_LANES))


class NormArguments(NamedTuple):
    rowset: int
    source: int
    source_rows: int  # For each row the source row to take, or 0 to take them in order.
    weight: int
    output: int
    stride: int
    width: int
    epsilon: float


def norm(variant: Variant) -> Kernel:
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(NormArguments, arguments)
        start, stop = share(row_count(a.rowset), task, tasks)
        for row in range(start, stop):
            source = a.source + a.stride * (int64s(a.source_rows)[row] if a.source_rows else row)
            output = a.output + row * a.stride
            normalise_row(tag, source, a.weight, output, a.width, a.stride, a.epsilon)

    return kernel


@microkernel
def standardise_row(
    e: Emitter,
    variant: Variant,
    source: Pointer,
    weight: Pointer,
    output: Pointer,
    width: Int,
    stride: Int,
    epsilon: Float,
) -> None:
    """The bias lies one row after the weight."""
    total, squares = Variable(e.floats(0.0)), Variable(e.floats(0.0))
    with e.loop(0, width * 4, 4 * ROW_LANES) as at:
        total.set(total.get() + (source + at).load(F32, ROW_LANES))
    count = width.convert("sitofp", F32)
    mean = total.get().total() / count
    with e.loop(0, width * 4, 4 * ROW_LANES) as at:
        is_inside = e.lane_numbers().compare("<", (width - at / 4).convert("trunc", I32))
        centred = ((source + at).load(F32, ROW_LANES) - mean).where(is_inside, 0.0)
        squares.add_product(centred, centred)
    factor = inverse_rms(squares.get().total(), count, epsilon)
    with e.loop(0, stride, 4 * ROW_LANES) as at:
        values, scale, bias = (
            (x + at).load(F32, ROW_LANES) for x in (source, weight, weight + stride)
        )
        (output + at).store(((values - mean) * factor).fma(scale, bias))


def layer_norm(variant: Variant) -> Kernel:
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(NormArguments, arguments)
        start, stop = share(row_count(a.rowset), task, tasks)
        for row in range(start, stop):
            source = a.source + a.stride * (int64s(a.source_rows)[row] if a.source_rows else row)
            output = a.output + row * a.stride
            standardise_row(tag, source, a.weight, output, a.width, a.stride, a.epsilon)

    return kernel


@microkernel
def normalise_head(
    e: Emitter, variant: Variant, head: Pointer, weight: Pointer, output: Pointer, epsilon: Float
) -> None:
    values = head.load(F32, variant.head_dim)
    factor = inverse_rms((values * values).total(), variant.head_dim, epsilon)
    output.store(values * factor * weight.load(F32, variant.head_dim))


def norm_heads(variant: Variant) -> Kernel:
    tag, head_bytes = str(variant), 4 * variant.head_dim

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(NormArguments, arguments)
        start, stop = share(row_count(a.rowset), task, tasks)
        for row in range(start, stop):
            source = a.source + a.stride * (int64s(a.source_rows)[row] if a.source_rows else row)
            output = a.output + row * a.stride
            for at in range(0, 4 * a.width, head_bytes):
                normalise_head(tag, source + at, a.weight, output + at, a.epsilon)

    return kernel


class CopyArguments(NamedTuple):
    rowset: int
    source: int
    source_rows: int  # As for the norm.
    output: int
    stride: int


def copy(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(CopyArguments, arguments)
        start, stop = share(row_count(a.rowset), task, tasks)
        for row in range(start, stop):
            taken = int64s(a.source_rows)[row] if a.source_rows else row
            source, output = int64s(a.source + taken * a.stride), int64s(a.output + row * a.stride)
            for index in range(a.stride // 8):
                output[index] = source[index]

    return kernel
