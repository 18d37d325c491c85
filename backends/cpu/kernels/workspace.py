"""Where attention keeps its intermediate results in a thread's scratch memory."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.jit import Variant
from backends.cpu.kernels.vector import CACHE_LINE
from scheduler.arithmetic import round_up
from scheduler.config import BLOCK_SIZE

# Positions are attended to a chunk at a time. Chunks lie at fixed places in the sequence.
CHUNK_PAGES = 16
CHUNK_POSITIONS = CHUNK_PAGES * BLOCK_SIZE
# The most tiles of queries that take turns on a chunk while it is in the processor's cache.
BUNDLE_TILES = 16
# The size of one float for each position of a page.
PAGE_FLOATS_BYTES = 4 * BLOCK_SIZE
WEIGHTS_BYTES = 2 * CHUNK_POSITIONS

# A summary is what some positions add to a query's result. It has their largest score, and
# relative to that the total of their weights, and their weighted sum of values.
PEAK_AT = 0
TOTAL_AT = 4
# The scale of a chunk's integer weights.
STEP_AT = 8
SUMS_AT = CACHE_LINE


class Workspace(NamedTuple):
    """Offsets of lists, and the sizes of their entries."""

    tile_rows: int
    page_bytes: int
    head_bytes: int
    output_bytes: int
    # The size of a page's values, in latent attention. Otherwise 0.
    latent_bytes: int
    scores_bytes: int
    summary_bytes: int
    query_bytes: int
    # For one tile and one chunk. The scores of each query come first, at offset 0.
    value_scales_at: int
    weights_at: int
    chunk_summaries_at: int
    # For each query of a bundle: its integers with their scale, and the summary of all chunks.
    queries_at: int
    summaries_at: int
    # The values of one chunk, in latent attention.
    latent_at: int
    size: int


def workspace_of(variant: Variant) -> Workspace:
    rows = variant.isa.attention_rows
    # Pages are scored several at a time, which may run past the end of the chunk.
    scores_bytes = (CHUNK_PAGES + variant.isa.attention_vectors) * PAGE_FLOATS_BYTES
    summary_bytes = SUMS_AT + round_up(4 * variant.value_dim, CACHE_LINE)
    query_bytes = round_up(2 * variant.head_dim + 4, CACHE_LINE)
    value_scales_at = rows * scores_bytes
    weights_at = value_scales_at + scores_bytes
    chunk_summaries_at = weights_at + rows * WEIGHTS_BYTES
    queries_at = chunk_summaries_at + rows * summary_bytes
    summaries_at = queries_at + BUNDLE_TILES * rows * query_bytes
    latent_at = summaries_at + BUNDLE_TILES * rows * summary_bytes
    latent_bytes = 2 * BLOCK_SIZE * variant.latent_dim
    return Workspace(
        tile_rows=rows,
        page_bytes=variant.page_format.page_bytes,
        head_bytes=4 * variant.head_dim,
        output_bytes=4 * variant.value_dim,
        latent_bytes=latent_bytes,
        scores_bytes=scores_bytes,
        summary_bytes=summary_bytes,
        query_bytes=query_bytes,
        value_scales_at=value_scales_at,
        weights_at=weights_at,
        chunk_summaries_at=chunk_summaries_at,
        queries_at=queries_at,
        summaries_at=summaries_at,
        latent_at=latent_at,
        size=latent_at + CHUNK_PAGES * latent_bytes,
    )
