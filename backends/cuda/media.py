"""What the pictures in a step's prompts change: rows' values, their angles and what they see."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from backends.cuda.gpu import Gpu
from backends.models.rope import Rope
from backends.vision.features import Media
from scheduler.step import Slice


def may_have_features(step: list[Slice]) -> bool:
    """Return whether the step computes part of a prompt that has media."""
    prompts = (slice_ for slice_ in step if slice_.start < slice_.prompt_length)
    return any(slice_.context.media is not None for slice_ in prompts)


class MediaRows:
    """The rope tables on the device, and the current step's media features."""

    def __init__(self, gpu: Gpu, ropes: Collection[Rope], context_length: int, rows: int) -> None:
        self._gpu = gpu
        self._context_length = context_length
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
        """Switch LongRoPE's tables, if the context has turned out short."""
        for rope, table in self.angles.items():
            if context_length <= rope.short_length:
                table[:context_length] = torch.from_numpy(rope.table(context_length))

    def load(self, step: list[Slice], columns: Mapping[str, NDArray[np.int32]]) -> None:
        """Upload a step's media, and change the batch's `columns`, which are those of text."""
        self.features = []
        row = 0
        for slice_ in step:
            media = slice_.context.media
            if media is not None:
                self._load_features(media, slice_, row, columns["token"])
                self._load_angles(media, slice_, row, columns["angle_row"])
                _mark_runs(media, slice_, columns["run_last"][row:])
            row += slice_.end - slice_.start

    def _load_features(
        self, media: Media, slice_: Slice, row: int, tokens: NDArray[np.int32]
    ) -> None:
        for tile in media.features:
            first = bisect_left(tile.positions, slice_.start)
            end = bisect_left(tile.positions, slice_.end)
            if first < end:
                rows = np.array(tile.positions[first:end], np.int64) + (row - slice_.start)
                values = np.array(tile.values[first:end])
                self.features.append((self._gpu.upload(rows), self._gpu.upload(values)))
                if media.stand_in is not None:
                    tokens[rows] = media.stand_in

    def _load_angles(
        self, media: Media, slice_: Slice, row: int, angle_rows: NDArray[np.int32]
    ) -> None:
        in_prompt = max(0, min(slice_.end, slice_.prompt_length) - slice_.start)
        angle_rows[row + in_prompt : row + slice_.end - slice_.start] += media.position_offset
        if media.angles is not None and in_prompt:
            first = self._context_length + row
            angles = media.angles[slice_.start :][:in_prompt]
            for table in self.angles.values():
                table[first : first + in_prompt] = self._gpu.upload(np.array(angles))
            angle_rows[row : row + in_prompt] = np.arange(first, first + in_prompt)


def _mark_runs(media: Media, slice_: Slice, run_lasts: NDArray[np.int32]) -> None:
    """Give each of a slice's rows that is in a whole run the run's last position."""
    for run in media.whole_runs:
        if slice_.start <= run.start < slice_.end:
            run_lasts[run.start - slice_.start : run.stop - slice_.start] = run[-1]
