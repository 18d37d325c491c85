"""Qwen3-VL and Qwen3.5: images keep their shape, and tokens have a time, a row and a column."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import AutoModel
from transformers.initialization import no_init_weights
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as processing

from backends.contract.errors import RequestError, StartupError, one_line
from backends.models.ops import ApplyFeatures, Attention, DeltaRule
from backends.models.source import ModelSource
from backends.vision.encoder import Tile, Visual, load_processor, load_weights, normalised
from backends.vision.features import Features, Media
from backends.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from PIL.Image import Image

    from backends.vision.video import Clip

_TOWER = "model.visual."
_START, _END = "<|vision_start|>", "<|vision_end|>"
# The processor's own limit is 16 M pixels, and the tower's attention is quadratic in them.
_MOST_PIXELS = {"low": 512 * 512, "auto": 1024 * 1024}


class Qwen3Vl:
    weight_prefixes = (_TOWER,)
    slot_pattern = r"<\|image_pad\|>|<\|vision_start\|><\|video_pad\|><\|vision_end\|>"

    def __init__(self, source: ModelSource, checkpoint: Checkpoint) -> None:
        config, vision = source.config, source.config.vision_config
        self.part_types = {"image": "image", "video": "video"}
        self.placeholder_ids = frozenset([config.image_token_id, config.video_token_id])
        self._processor = load_processor(processing.Qwen2VLImageProcessorPil, source.path)
        self._video_pixels = _video_pixels(source.path)
        self._patch: int = vision.patch_size
        self._merge: int = vision.spatial_merge_size
        self._frames: int = vision.temporal_patch_size
        rope = source.decoder.each(Attention)[0].rope
        assert rope is not None
        self._rope, self._levels = rope, len(source.decoder.each(ApplyFeatures))
        # Which of time, row and column turns each pair of a head's dimensions.
        self._axes = np.zeros(len(rope.frequencies), np.intp)
        usual = (11, 11, 10) if source.decoder.each(DeltaRule) else (24, 20, 20)
        sections = config.text_config.rope_parameters.get("mrope_section", usual)
        for axis in (1, 2):
            self._axes[axis : 3 * sections[axis] : 3] = axis
        with no_init_weights():
            self.tower: Any = AutoModel.from_config(vision)
        self.tower.set_attn_implementation("sdpa")
        load_weights(self.tower, checkpoint, _TOWER)

    def image(self, image: Image, detail: str) -> Visual:
        least, most = (self._processor.size[key] for key in ("shortest_edge", "longest_edge"))
        size = self._fitted(image, least, min(most, _MOST_PIXELS.get(detail, most)))
        tile = self._tile([image], size)
        return Visual("<|image_pad|>" * tile.tokens, [tile])

    def video(self, clip: Clip) -> Visual:
        padding = -len(clip.frames) % self._frames
        frames, times = (
            clip.frames + clip.frames[-1:] * padding,
            clip.times + clip.times[-1:] * padding,
        )
        least, most = (pixels / len(frames) for pixels in self._video_pixels)
        size = self._fitted(frames[0], least, min(most, _MOST_PIXELS["low"]))
        text, tiles = "", []
        for first in range(0, len(frames), self._frames):
            tiles.append(tile := self._tile(frames[first : first + self._frames], size))
            middle = (times[first] + times[first + self._frames - 1]) / 2
            text += f"<{middle:.1f} seconds>{_START}{'<|video_pad|>' * tile.tokens}{_END}"
        return Visual(text, tiles)

    def _fitted(self, image: Image, least: float, most: float) -> tuple[int, int]:
        unit = self._patch * self._merge
        try:
            height, width = processing.smart_resize(
                image.height, image.width, unit, min(least, most), most
            )
        except ValueError as error:
            raise RequestError(one_line(error)) from error
        return width, height

    def _tile(self, frames: Sequence[Image], size: tuple[int, int]) -> Tile:
        resample = self._processor.resample
        pixels = np.stack([np.asarray(frame.resize(size, resample)) for frame in frames])
        unit = self._patch * self._merge
        return Tile(pixels.transpose(0, 3, 1, 2), (size[1] // unit, size[0] // unit))

    def encode(self, tile: Tile) -> torch.Tensor:
        (rows, columns), merge, patch = tile.grid, self._merge, self._patch
        frames = normalised(tile, self._processor).expand(self._frames, -1, -1, -1)
        patches = frames.reshape(self._frames, 3, rows, merge, patch, columns, merge, patch)
        # To [token, patch of the token] by [channel, frame, pixel].
        patches = patches.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(tile.tokens * merge**2, -1)
        output = self.tower(patches, torch.tensor([[1, rows * merge, columns * merge]]))
        levels = [output.pooler_output, *output.get("deepstack_features", ())]
        return torch.stack(levels[: self._levels], dim=1)

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media:
        """A tile takes up only as many positions as its longer side has tokens."""
        positions = np.tile(np.arange(length), (3, 1))
        offset = 0
        for tile, each in zip(tiles, features, strict=True):
            start = each.positions[0]
            end = start + tile.tokens
            positions[:, start:end] = start + offset + np.indices((1, *tile.grid)).reshape(3, -1)
            offset += max(tile.grid) - tile.tokens
            positions[:, end:] = np.arange(end, length) + offset
        return Media(features, self._rope.rows(positions[self._axes].T), offset)


def _video_pixels(folder: Path) -> tuple[int, int]:
    """The least and the most pixels of all frames together."""
    size = {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32}
    alone, joint = folder / "video_preprocessor_config.json", folder / "processor_config.json"
    try:
        if alone.exists():
            size |= json.loads(alone.read_bytes()).get("size", {})
        if joint.exists():
            size |= json.loads(joint.read_bytes()).get("video_processor", {}).get("size", {})
        return int(size["shortest_edge"]), int(size["longest_edge"])
    except (ValueError, TypeError, AttributeError) as error:
        message = f"the video settings in {folder} are malformed: {one_line(error)}"
        raise StartupError(message) from error
