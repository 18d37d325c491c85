"""The seeing half of a model: from a chat's attachments to the features of its prompt."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from backends.chat.messages.parts import Attachment, refusal
from backends.contract.errors import RequestError, UnavailableError
from backends.vision.decoding import MediaDecoder
from backends.vision.features import Features, Media
from backends.vision.limits import MediaLimits
from backends.vision.sources import Sources
from backends.vision.tiles import Tile, Visual
from backends.vision.tower import FeatureValues, Tower


class Vision:
    """Reads, places and encodes attachments. The tower outlasts it when the limits change."""

    def __init__(self, tower: Tower, limits: MediaLimits, local_folder: str | None) -> None:
        self._tower = tower
        self._processor = tower.processor
        self._limits = limits
        self.part_types = self._processor.part_types
        self._marker = re.compile(self._processor.marker_pattern)
        self._sources = Sources(limits, local_folder)
        self._decoder = MediaDecoder(limits)

    def close(self) -> None:
        self._decoder.close()

    def excess(self, attachments: Sequence[Attachment]) -> RequestError | None:
        """Return the refusal for too many images or videos, if there are too many."""
        counts = Counter(attachment.kind for attachment in attachments)
        for kind, most in (("image", self._limits.images), ("video", self._limits.videos)):
            if counts[kind] > most:
                return refusal(f"{counts[kind]} {kind}s exceed the limit of {most} (media.{kind}s)")
        return None

    def read(self, attachment: Attachment, raise_if_cancelled: Callable[[], None]) -> Visual:
        """Fetch, decode and resize an attachment."""
        is_image = attachment.kind == "image"
        max_bytes = self._limits.image_bytes if is_image else self._limits.video_bytes
        try:
            data = self._sources.read_blocking(attachment.source, max_bytes, raise_if_cancelled)
            with self._decoder.turns[attachment.kind]:
                raise_if_cancelled()
                clip = self._decoder.decode(attachment.kind, data, raise_if_cancelled)
                if is_image:
                    return self._processor.image(clip.frames[0], attachment.detail)
                return self._processor.video(clip)
        except UnavailableError:
            raise
        except RequestError as error:
            raise refusal(f"cannot use the {attachment.kind}: {error}") from error

    def expand(self, rendered: str, visuals: Sequence[Visual]) -> str:
        """Replace the chat template's marker for each attachment by its placeholders."""
        text, *followers = self._marker.split(rendered)
        if len(followers) != len(visuals):
            raise refusal(
                f"the model's chat template shows {len(followers)} of {len(visuals)} images and "
                "videos; put them in user messages"
            )
        for visual, follower in zip(visuals, followers, strict=True):
            text += visual.text + follower
        return text

    def encode(
        self,
        ids: Sequence[int],
        tiles: Sequence[Tile],
        salt: bytes,
        raise_if_cancelled: Callable[[], None],
    ) -> Media:
        """Run the tower, and return its features at the prompt's placeholders."""
        placeholders = self._processor.placeholder_ids
        positions = [index for index, token in enumerate(ids) if token in placeholders]
        bounds = list(accumulate((tile.tokens for tile in tiles), initial=0))
        if len(positions) != bounds[-1]:
            raise refusal("the prompt's placeholders do not agree with its images and videos")
        encoded = self._tower.encode(tiles, salt, raise_if_cancelled)
        features = [
            Features(positions[start:end], values, _digest(tile, values))
            for (start, end), values, tile in zip(pairwise(bounds), encoded, tiles, strict=True)
        ]
        return self._processor.media(len(ids), tiles, features)


def _digest(tile: Tile, values: FeatureValues) -> bytes:
    """Hash the features too, which the processor's settings and the tower's device also decide."""
    digest = hashlib.sha256(tile.digest)
    digest.update(values.data)
    if tile.time:
        digest.update(str(tile.time).encode())
    return digest.digest()
