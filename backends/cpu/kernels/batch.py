"""The first kernel of a step: expands one record for each slice into one for each row."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.jit import Kernel, Variant, helper
from backends.cpu.kernels.memory import int32s, int64s, read
from backends.cpu.kernels.rowset import append_groups, row_count

# Tokens of one slice that attend in one task; a multiple of every attention tile's rows.
SECTION_TOKENS = 48


class SliceRecord(NamedTuple):
    """A `Slice` as Python hands it to the kernels."""

    tokens: int
    start: int
    end: int
    block_tables: int  # The address of a list with the address of each block table.
    media: int  # The address of a MediaRecord, or 0.
    second_segment: int  # Its first position.


class MediaRecord(NamedTuple):
    """A prompt's `Media`."""

    prompt_length: int
    features: int  # For each prompt position, the address of its features or 0.
    angles: int
    position_offset: int
    run_lasts: int  # For each prompt position, its `Row.run_last`.
    stand_in: int  # Or -1.


class Row(NamedTuple):
    """What kernels know about one token of the step."""

    token: int
    position: int
    block_tables: int
    rope_position: int
    angles: int  # A rope table to use in place of the model's, or 0.
    features: int
    segment: int
    slice_end: int
    run_last: int  # The last position of the token's whole run, or else its own.


class Section(NamedTuple):
    """Consecutive rows of one slice, which attend together."""

    first_row: int
    rows: int


SLICE_BYTES, ROW_BYTES, SECTION_BYTES = (
    8 * len(kind._fields) for kind in (SliceRecord, Row, Section)
)


class ExpandArguments(NamedTuple):
    rowset: int
    slices: int
    rows: int
    sections: int


@helper
def _write_row(address: int, slice_: SliceRecord, position: int) -> None:
    token = int32s(slice_.tokens)[position]
    run_last = position
    rope_position = position
    angles = 0
    features = 0
    if slice_.media:
        media = read(MediaRecord, slice_.media)
        if position < media.prompt_length:
            angles = media.angles
            features = int64s(media.features)[position]
            run_last = int64s(media.run_lasts)[position]
            if features and media.stand_in >= 0:
                token = media.stand_in
        else:
            rope_position += media.position_offset
    fields = int64s(address)
    fields[0] = token
    fields[1] = position
    fields[2] = slice_.block_tables
    fields[3] = rope_position
    fields[4] = angles
    fields[5] = features
    fields[6] = 1 if position >= slice_.second_segment else 0
    fields[7] = slice_.end
    fields[8] = run_last


def expand(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(ExpandArguments, arguments)
        total = row_count(args.rowset)
        append_groups(args.rowset, 0, 0, total, 0)
        row = 0
        next_slice = args.slices
        next_section = args.sections
        while row < total:
            slice_ = read(SliceRecord, next_slice)
            next_slice += SLICE_BYTES
            for position in range(slice_.start, slice_.end):
                _write_row(args.rows + row * ROW_BYTES, slice_, position)
                if (position - slice_.start) % SECTION_TOKENS == 0:
                    fields = int64s(next_section)
                    fields[0] = row
                    fields[1] = min(SECTION_TOKENS, slice_.end - position)
                    next_section += SECTION_BYTES
                row += 1

    return kernel


class GroupArguments(NamedTuple):
    rowset: int


def group_rows(variant: Variant) -> Kernel:
    """Build the kernel that fills in the groups of a row set whose size Python has set."""

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        rowset = read(GroupArguments, arguments).rowset
        append_groups(rowset, 0, 0, row_count(rowset), 0)

    return kernel
