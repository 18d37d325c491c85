"""A row set tells kernels how many rows a step has, and which matrix each group of them uses.

It is an int64 table: rows, groups, then (first row, matrix) for each group, then the end row.
Dense rows are grouped too, so that a group's activations stay in the second-level cache.
"""

from __future__ import annotations

from backends.cpu.kernels.jit import helper
from backends.cpu.kernels.memory import int64s

GROUP_ROWS = 192


def table_length(rows: int, matrices: int = 1) -> int:
    """Return the most entries that a row set's table can need."""
    return 3 + 2 * (rows // GROUP_ROWS + matrices)


@helper
def row_count(rowset: int) -> int:
    return int(int64s(rowset)[0])


@helper
def source_row(source_rows: int, row: int) -> int:
    """Look a row up in a table of source rows. The address 0 stands for rows in order."""
    return int(int64s(source_rows)[row]) if source_rows else row


@helper
def group_count(rowset: int) -> int:
    return int(int64s(rowset)[1])


@helper
def group_at(rowset: int, group: int) -> tuple[int, int, int]:
    """Return the first row, the end row and the matrix of a group."""
    table = int64s(rowset)
    return table[2 + 2 * group], table[4 + 2 * group], table[3 + 2 * group]


@helper
def group_of(rowset: int, row: int) -> int:
    """Return the group that has a row."""
    low, high = 0, group_count(rowset)
    while high - low > 1:
        middle = (low + high) // 2
        if group_at(rowset, middle)[0] <= row:
            low = middle
        else:
            high = middle
    return low


@helper
def is_one_tile(rows: int, limits: tuple[int, int]) -> bool:
    return rows <= limits[1]


@helper
def even_tile_rows(rows: int, limits: tuple[int, int]) -> int:
    """Return the height that cuts a group into even tiles: 8 and 8 rows beat 12 and 4.

    `limits` are those of `WeightFormat.tile_limits`.
    """
    usual, _ = limits
    tiles = 1 if is_one_tile(rows, limits) else (rows + usual - 1) // usual
    return (rows + tiles - 1) // tiles


@helper
def append_groups(rowset: int, group: int, first: int, end: int, matrix: int) -> int:
    """Write rows `first` to `end` as groups from number `group` on; return the next number."""
    table = int64s(rowset)
    for row in range(first, end, GROUP_ROWS):
        table[2 + 2 * group] = row
        table[3 + 2 * group] = matrix
        group += 1
    table[1] = group
    table[2 + 2 * group] = end
    return group
