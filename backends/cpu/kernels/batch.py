"""The first kernel of a step: expands one record for each slice into one for each row."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.jit import Kernel, Variant
from backends.cpu.kernels.memory import int32s, int64s, read
from backends.cpu.kernels.rowset import append_groups, row_count

# Tokens of one slice that attend in one task; a multiple of every attention tile's rows.
SPAN_TOKENS = 12


class SliceRecord(NamedTuple):
    tokens: int
    start: int
    end: int
    block_table: int


class Row(NamedTuple):
    token: int
    position: int
    block_table: int


class Span(NamedTuple):
    first_row: int
    rows: int


SLICE_BYTES, ROW_BYTES, SPAN_BYTES = (8 * len(kind._fields) for kind in (SliceRecord, Row, Span))


class ExpandArguments(NamedTuple):
    rowset: int
    slices: int
    rows: int
    spans: int


def expand(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(ExpandArguments, arguments)
        total = row_count(a.rowset)
        append_groups(a.rowset, 0, 0, total, 0)
        row, next_slice, next_span = 0, a.slices, a.spans
        while row < total:
            piece = read(SliceRecord, next_slice)
            next_slice += SLICE_BYTES
            for position in range(piece.start, piece.end):
                fields = int64s(a.rows + row * ROW_BYTES)
                fields[0], fields[1] = int32s(piece.tokens)[position], position
                fields[2] = piece.block_table
                if (position - piece.start) % SPAN_TOKENS == 0:
                    fields = int64s(next_span)
                    fields[0], fields[1] = row, min(SPAN_TOKENS, piece.end - position)
                    next_span += SPAN_BYTES
                row += 1

    return kernel


class GroupArguments(NamedTuple):
    rowset: int


def group_rows(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        rowset = read(GroupArguments, arguments).rowset
        append_groups(rowset, 0, 0, row_count(rowset), 0)

    return kernel
