"""Kernels that work on one row at a time: embeddings, norms and copies."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.batch import ROW_BYTES, Row
from backends.cpu.kernels.formats import QUANT_BLOCK, BlockReader, WeightFormat
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import float32s, int64s, read, share
from backends.cpu.kernels.rowset import row_count, source_row
from backends.cpu.kernels.vector import (
    F32,
    I8,
    I32,
    ROW_LANES,
    Emitter,
    Float,
    Int,
    Pointer,
    Value,
    Variable,
    vector,
)


def _widen_block(reader: BlockReader, layout: WeightFormat, output: Pointer) -> None:
    if not layout.is_integer:
        for index in range(QUANT_BLOCK):
            (output + 4 * index).store(reader.floats(index))
        return
    if layout.has_short_weights:
        shorts = Value.joined([reader.operand(index) for index in range(QUANT_BLOCK // 2)])
        output.store(shorts.convert("sitofp", F32) * reader.scale(0).lane(0))
        return
    zero_point = layout.stored_zero_point(output.e.isa)
    for quad in range(QUANT_BLOCK // 4):
        stored = reader.quad(quad).view(vector(I8, 4))
        integers = stored.convert("zext" if zero_point else "sext", I32) - zero_point
        part = quad * 4 * layout.scales_per_block // QUANT_BLOCK
        scale = reader.scale(part).lane(0)
        values = integers.convert("sitofp", F32) * scale
        if layout.has_minimum:
            values = values - reader.minimum(part).lane(0)
        (output + 16 * quad).store(values)


@microkernel
def widen_column(
    e: Emitter, variant: Variant, panel: Pointer, column: Int, blocks: Int, output: Pointer
) -> None:
    """Decode one column of a panel, which is one row of the stored matrix, to float32."""
    layout = variant.layout
    with e.loop(0, blocks) as index:
        reader = BlockReader(layout, *layout.block_at(panel, index), column, 1)
        _widen_block(reader, layout, output + index * (4 * QUANT_BLOCK))


class EmbedArguments(NamedTuple):
    rowset: int
    indices: int  # The address of one field of the first row's record.
    weights: int
    panel_bytes: int
    blocks: int
    output: int
    stride: int


def embed(variant: Variant) -> Kernel:
    """Build the kernel that looks rows up in a matmul's panels, so a tied LM head is held once."""
    tag = str(variant)
    width = variant.isa.panel_width

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(EmbedArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            token = int64s(args.indices + row * ROW_BYTES)[0]
            panel = args.weights + token // width * args.panel_bytes
            widen_column(tag, panel, token % width, args.blocks, args.output + row * args.stride)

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
        args = read(FeatureArguments, arguments)
        for row in range(row_count(args.rowset)):
            features = read(Row, args.rows + row * ROW_BYTES).features
            if not features:
                continue
            source = float32s(features + 4 * args.level * args.width)
            target = float32s(args.target + row * args.stride)
            for index in range(args.width):
                target[index] = target[index] + source[index] if args.level else source[index]

    return kernel


def inverse_rms(sum_of_squares: Float, count: Float | int, epsilon: Float) -> Float:
    return epsilon.match(1.0) / (sum_of_squares / count + epsilon).apply("sqrt")


@microkernel
def rms_norm_row(
    e: Emitter,
    variant: Variant,
    source: Pointer,
    weight: Pointer,
    output: Pointer,
    width: Int,
    stride: Int,
    epsilon: Float,
) -> None:
    """Apply the RMS norm to a row."""
    squares = Variable(e.floats(0.0))
    with e.loop(0, width * 4, 4 * ROW_LANES) as offset:
        values = (source + offset).load(F32, ROW_LANES)
        squares.add_product(values, values)
    factor = inverse_rms(squares.get().total(), width.convert("sitofp", F32), epsilon)
    with e.loop(0, stride, 4 * ROW_LANES) as offset:
        scaled = (source + offset).load(F32, ROW_LANES) * factor
        (output + offset).store(scaled * (weight + offset).load(F32, ROW_LANES))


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
        args = read(NormArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            source = args.source + args.stride * source_row(args.source_rows, row)
            output = args.output + row * args.stride
            rms_norm_row(tag, source, args.weight, output, args.width, args.stride, args.epsilon)

    return kernel


@microkernel
def layer_norm_row(
    e: Emitter,
    variant: Variant,
    source: Pointer,
    weight: Pointer,
    output: Pointer,
    width: Int,
    stride: Int,
    epsilon: Float,
) -> None:
    """Apply the layer norm to a row. The bias lies one row after the weight."""
    total = Variable(e.floats(0.0))
    squares = Variable(e.floats(0.0))
    with e.loop(0, width * 4, 4 * ROW_LANES) as offset:
        total.set(total.get() + (source + offset).load(F32, ROW_LANES))
    count = width.convert("sitofp", F32)
    mean = total.get().total() / count
    with e.loop(0, width * 4, 4 * ROW_LANES) as offset:
        is_inside = e.lane_numbers().compare("<", (width - offset / 4).convert("trunc", I32))
        centred = ((source + offset).load(F32, ROW_LANES) - mean).where(is_inside, 0.0)
        squares.add_product(centred, centred)
    factor = inverse_rms(squares.get().total(), count, epsilon)
    with e.loop(0, stride, 4 * ROW_LANES) as offset:
        biases = weight + stride
        values = (source + offset).load(F32, ROW_LANES)
        scale = (weight + offset).load(F32, ROW_LANES)
        bias = (biases + offset).load(F32, ROW_LANES)
        (output + offset).store(((values - mean) * factor).fma(scale, bias))


def layer_norm(variant: Variant) -> Kernel:
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(NormArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            source = args.source + args.stride * source_row(args.source_rows, row)
            output = args.output + row * args.stride
            layer_norm_row(tag, source, args.weight, output, args.width, args.stride, args.epsilon)

    return kernel


@microkernel
def rms_norm_head(
    e: Emitter, variant: Variant, head: Pointer, weight: Pointer, output: Pointer, epsilon: Float
) -> None:
    """Apply the RMS norm to a head."""
    values = head.load(F32, variant.head_dim)
    factor = inverse_rms((values * values).total(), variant.head_dim, epsilon)
    output.store(values * factor * weight.load(F32, variant.head_dim))


def norm_heads(variant: Variant) -> Kernel:
    tag = str(variant)
    head_bytes = 4 * variant.head_dim

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(NormArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            source = args.source + args.stride * source_row(args.source_rows, row)
            output = args.output + row * args.stride
            for offset in range(0, 4 * args.width, head_bytes):
                rms_norm_head(tag, source + offset, args.weight, output + offset, args.epsilon)

    return kernel


class CopyArguments(NamedTuple):
    rowset: int
    source: int
    source_rows: int  # As for the norm.
    output: int
    stride: int


def copy(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(CopyArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            taken = source_row(args.source_rows, row)
            source = int64s(args.source + taken * args.stride)
            output = int64s(args.output + row * args.stride)
            for index in range(args.stride // 8):
                output[index] = source[index]

    return kernel
