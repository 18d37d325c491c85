"""The first kernel of a step: expands one record for each slice into one for each row."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.jit import Kernel, Variant, helper
from backends.cpu.kernels.memory import int32s, int64s, read
from backends.cpu.kernels.rowset import append_groups, row_count

# Tokens of one slice that attend in one task; a multiple of every attention tile's rows.
SPAN_TOKENS = 12


class SliceRecord(NamedTuple):
    tokens: int
    start: int
    end: int
    block_tables: int  # The address of a list with the address of each block table.
    media: int  # The address of a MediaRecord, or 0.
    second_segment: int  # Its first position.


class MediaRecord(NamedTuple):
    prompt_length: int
    features: int  # For each prompt position, the address of its features or 0.
    angles: int
    position_offset: int


class Row(NamedTuple):
    token: int
    position: int
    block_tables: int
    rope_position: int
    angles: int  # A rope table to use in place of the model's, or 0.
    features: int
    segment: int
    slice_end: int


class Span(NamedTuple):
    first_row: int
    rows: int


SLICE_BYTES, ROW_BYTES, SPAN_BYTES = (8 * len(kind._fields) for kind in (SliceRecord, Row, Span))


class ExpandArguments(NamedTuple):
    rowset: int
    slices: int
    rows: int
    spans: int


@helper
def _write_row(address: int, piece: SliceRecord, position: int) -> None:
    rope_position, angles, features = position, 0, 0
    if piece.media:
        media = read(MediaRecord, piece.media)
        if position < media.prompt_length:
            angles, features = media.angles, int64s(media.features)[position]
        else:
            rope_position += media.position_offset
    fields = int64s(address)
    fields[0] = int32s(piece.tokens)[position]
    fields[1] = position
    fields[2] = piece.block_tables
    fields[3] = rope_position
    fields[4] = angles
    fields[5] = features
    fields[6] = position >= piece.second_segment
    fields[7] = piece.end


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
                _write_row(a.rows + row * ROW_BYTES, piece, position)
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
