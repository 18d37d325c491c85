"""What the pictures in a step's prompts change: some rows' values, and the angles of rows."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray

from backends.cuda.gpu import Gpu
from backends.models.rope import Rope
from backends.vision.features import Media
from scheduler.step import Slice


def may_have_features(step: list[Slice]) -> bool:
    return any(each.start < each.prompt_length and each.context.media is not None for each in step)


class MediaRows:
    def __init__(self, gpu: Gpu, ropes: Collection[Rope], context_length: int, rows: int) -> None:
        self._gpu, self._context_length = gpu, context_length
        # Past the model's own rows come those that this step's prompts bring.
        self.angles = {
            rope: torch.zeros(context_length + rows, rope.width, device=gpu.device)
            for rope in ropes
        }
        for rope, table in self.angles.items():
            table[:context_length] = torch.from_numpy(rope.table(context_length))
        # The rows that have features, and their values as [row, level, width].
        self.features: list[tuple[torch.Tensor, torch.Tensor]] = []

    def shorten(self, context_length: int) -> None:
        for rope, table in self.angles.items():
            if context_length <= rope.short_length:
                table[:context_length] = torch.from_numpy(rope.table(context_length))

    def load(self, step: list[Slice], angle_rows: NDArray[np.int32]) -> None:
        """`angle_rows` comes with each row's position, and gets its place among the angles."""
        self.features, row = [], 0
        for piece in step:
            if (media := piece.context.media) is not None:
                self._load_features(media, piece, row)
                self._load_angles(media, piece, row, angle_rows)
            row += piece.end - piece.start

    def _load_features(self, media: Media, piece: Slice, row: int) -> None:
        for each in media.features:
            first, end = (bisect_left(each.positions, at) for at in (piece.start, piece.end))
            if first < end:
                rows = np.array(each.positions[first:end], np.int64) + (row - piece.start)
                values = np.array(each.values[first:end])
                self.features.append((self._gpu.upload(rows), self._gpu.upload(values)))

    def _load_angles(
        self, media: Media, piece: Slice, row: int, angle_rows: NDArray[np.int32]
    ) -> None:
        in_prompt = max(0, min(piece.end, piece.prompt_length) - piece.start)
        angle_rows[row + in_prompt : row + piece.end - piece.start] += media.position_offset
        if media.angles is not None and in_prompt:
            first, own = self._context_length + row, media.angles[piece.start :][:in_prompt]
            for table in self.angles.values():
                table[first : first + in_prompt] = self._gpu.upload(np.array(own))
            angle_rows[row : row + in_prompt] = np.arange(first, first + in_prompt)
