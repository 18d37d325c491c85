"""The tables through which a step's slices reach the kernels, at addresses that never change."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch

from backends.cuda.gpu import Gpu
from backends.cuda.kernels.attention import SPAN_FIELDS
from backends.models.ops import Attention
from backends.runtime.sizing import BLOCK_SIZE
from backends.vision.features import Media
from scheduler.step import Slice

_ROW_FIELDS = 4


def query_tile(layer: Attention) -> int:
    """The query heads, of consecutive tokens, that one attention program takes."""
    return max(64, 1 << (layer.heads // layer.kv_heads - 1).bit_length())


class Batch:
    def __init__(
        self,
        gpu: Gpu,
        layers: Sequence[Attention],
        context_length: int,
        max_rows: int,
        max_slices: int,
    ) -> None:
        self._gpu, self.device, self._context_length = gpu, gpu.device, context_length
        self._span_tokens = min(query_tile(each) * each.kv_heads // each.heads for each in layers)
        self._capacity = capacity = -(-max_rows // 16) * 16
        self._tables_at = (_ROW_FIELDS + SPAN_FIELDS.value) * capacity
        size = self._tables_at + max_slices * -(-context_length // BLOCK_SIZE) + capacity
        self._memory = torch.zeros(size, dtype=torch.int32, device=gpu.device)
        by_field = self._memory[: _ROW_FIELDS * capacity].view(_ROW_FIELDS, capacity)
        self.tokens, self.positions, self.slots, self.angle_rows = by_field
        self.spans = self._memory[_ROW_FIELDS * capacity : self._tables_at]
        self.tables = self._memory[self._tables_at :]
        # Past the model's own rows come those that this step's media prompts bring.
        self.angles = {
            rope: torch.zeros(context_length + capacity, rope.width, device=gpu.device)
            for rope in {layer.rope for layer in layers if layer.rope}
        }
        for rope, table in self.angles.items():
            table[:context_length] = torch.from_numpy(rope.table(context_length))
        self.rows = self.span_count = 0
        # The rows that have media features, and their values as [row, level, width].
        self.features: list[tuple[torch.Tensor, torch.Tensor]] = []

    def load(self, step: list[Slice], *, one_span_a_row: bool = False) -> None:
        span_tokens = 1 if one_span_a_row else self._span_tokens
        tokens, positions, slots, spans, tables = (array("i") for _ in range(5))
        for piece in step:
            start, end, table = piece.start, piece.end, piece.block_table
            for first in range(start, end, span_tokens):
                count = min(span_tokens, end - first)
                spans.extend((len(tokens) + first - start, count, first, len(tables)))
            tables += table[: -(-end // BLOCK_SIZE)]
            tokens += piece.tokens[start:end]
            positions.extend(range(start, end))
            slots.extend(
                table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(start, end)
            )
        self.rows, self.span_count = len(tokens), len(spans) // SPAN_FIELDS.value
        host = np.zeros(self._tables_at + len(tables), np.int32)
        fields = tokens, positions, slots, self._load_media(step, positions), spans
        for index, field in enumerate(fields):
            host[index * self._capacity :][: len(field)] = field
        host[self._tables_at :] = tables
        self._memory[: len(host)] = self._gpu.upload(host)

    def _load_media(self, step: list[Slice], positions: array[int]) -> array[int]:
        """Returns each row's place in the table of angles."""
        self.features, angle_rows, row = [], positions[:], 0
        for piece in step:
            if (media := piece.context and piece.context.media) is not None:
                self._load_features(media, piece, row)
                self._load_angles(media, piece, row, angle_rows)
            row += piece.end - piece.start
        return angle_rows

    def _load_features(self, media: Media, piece: Slice, row: int) -> None:
        for each in media.features:
            first, end = (bisect_left(each.positions, at) for at in (piece.start, piece.end))
            if first < end:
                rows = np.array(each.positions[first:end], np.int64) + (row - piece.start)
                values = np.array(each.values[first:end])
                self.features.append((self._gpu.upload(rows), self._gpu.upload(values)))

    def _load_angles(self, media: Media, piece: Slice, row: int, angle_rows: array[int]) -> None:
        in_prompt = max(0, min(piece.end, piece.prompt_length) - piece.start)
        for index in range(row + in_prompt, row + piece.end - piece.start):
            angle_rows[index] += media.position_offset
        if media.angles is not None and in_prompt:
            first, own = self._context_length + row, media.angles[piece.start :][:in_prompt]
            for table in self.angles.values():
                table[first : first + in_prompt] = self._gpu.upload(np.array(own))
            angle_rows[row : row + in_prompt] = array("i", range(first, first + in_prompt))
