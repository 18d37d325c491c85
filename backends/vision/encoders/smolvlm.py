"""SmolVLM (Idefics3): square tiles, then one of the whole image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from transformers.initialization import no_init_weights
from transformers.models.idefics3 import modeling_idefics3 as modeling
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from backends.models.source import ModelSource
from backends.vision.encoder import Tile, Visual, load_processor, load_weights, normalised
from backends.vision.features import Features, Media
from backends.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from PIL.Image import Image

    from backends.vision.video import Clip

_ENCODER = "model.vision_model."
_CONNECTOR = "model.connector."
_EDGE = "<fake_token_around_image>"


class SmolVlm:
    weight_prefixes = (_ENCODER, _CONNECTOR)
    slot_pattern = "<image>"

    def __init__(self, source: ModelSource, checkpoint: Checkpoint) -> None:
        config, vision = source.config, source.config.vision_config
        self.part_types = {"image": "image", "video": "image"}
        self.placeholder_ids = frozenset([config.image_token_id])
        self._processor = load_processor(Idefics3ImageProcessorPil, source.path)
        self._tile_edge: int = self._processor.max_image_size["longest_edge"]
        self._side: int = self._tile_edge // vision.patch_size // config.scale_factor
        with no_init_weights():
            self._encoder = modeling.Idefics3VisionTransformer(vision)
            self._connector = modeling.Idefics3Connector(config)
        self._encoder.set_attn_implementation("sdpa")
        load_weights(self._encoder, checkpoint, _ENCODER)
        load_weights(self._connector, checkpoint, _CONNECTOR)
        self.tower: torch.nn.Module = self._encoder

    def image(self, image: Image, detail: str) -> Visual:
        longest = self._processor.size["longest_edge"]
        whole_tiles = max(image.size) // self._tile_edge
        split = detail == "high" or (detail == "auto" and whole_tiles > 1)
        if split and detail == "auto":
            longest = min(longest, whole_tiles * self._tile_edge)
        cut = self._processor(
            [[image]],
            size={"longest_edge": longest},
            do_image_splitting=split,
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_row_col_info=True,
            input_data_format="channels_first",
        )
        grid = self._side, self._side
        tiles = [Tile(np.array(each, np.uint8)[None], grid) for each in cut["pixel_values"][0]]
        return Visual(self._text(cut["rows"][0][0], cut["cols"][0][0]), tiles)

    def _text(self, rows: int, columns: int) -> str:
        run = "<image>" * self._side**2
        lines = [
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns))
            for row in range(rows)
        ]
        whole = f"{_EDGE}<global-img>{run}{_EDGE}"
        return "\n".join([*lines, "", whole]) if lines else whole

    def video(self, clip: Clip) -> Visual:
        """SmolVLM2's frame labels without its introduction, which SmolVLM only repeats."""
        frames = [self.image(frame, "low") for frame in clip.frames]
        text = ""
        for seconds, frame in zip(map(int, clip.times), frames, strict=True):
            text += f"\nFrame from {seconds // 60:02}:{seconds % 60:02}:{frame.text}"
        return Visual(text + "\n\n", [frame.tiles[0] for frame in frames])

    def encode(self, tile: Tile) -> torch.Tensor:
        hidden = self._encoder(normalised(tile, self._processor)).last_hidden_state
        features: torch.Tensor = self._connector(hidden)
        return features[0, :, None]

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media:
        return Media(features)
