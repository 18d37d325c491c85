"""The seeing half of a model: from a chat's attachments to the features of its prompt."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from backends.chat.messages.parts import Attachment, refusal
from backends.contract.errors import RequestError, UnavailableError
from backends.vision.encoder import Tile, Visual
from backends.vision.features import Features, Media
from backends.vision.limits import MediaLimits
from backends.vision.sources import Sources
from backends.vision.tower import Tower

_POLL_SECONDS = 0.1


class Vision:
    """It borrows the tower, which outlasts a change of the limits."""

    def __init__(self, tower: Tower, limits: MediaLimits, local_folder: str | None) -> None:
        self._limits, self._sources = limits, Sources(limits, local_folder)
        self._tower = tower
        self._encoder = encoder = tower.encoder
        self.part_types, self._slot = encoder.part_types, re.compile(encoder.slot_pattern)
        from backends.vision.decoding import MediaDecoder

        self._decoder = MediaDecoder(limits)

    def close(self) -> None:
        self._decoder.close()

    def excess(self, attachments: Sequence[Attachment]) -> RequestError | None:
        counts = Counter(each.kind for each in attachments)
        for kind, most in (("image", self._limits.images), ("video", self._limits.videos)):
            if counts[kind] > most:
                return refusal(f"{counts[kind]} {kind}s exceed the limit of {most} (media.{kind}s)")
        return None

    def read(self, attachment: Attachment, check_wanted: Callable[[], None]) -> Visual:
        limits, is_image = self._limits, attachment.kind == "image"
        max_bytes = limits.image_bytes if is_image else limits.video_bytes
        try:
            # On a thread of its own, since the Python API's caller may be running an event loop.
            with ThreadPoolExecutor(1) as thread:
                data = thread.submit(self._load, attachment, max_bytes, check_wanted).result()
            with self._decoder.turns[attachment.kind]:
                check_wanted()
                clip = self._decoder.decode(attachment.kind, data, check_wanted)
                if is_image:
                    return self._encoder.image(clip.frames[0], attachment.detail)
                return self._encoder.video(clip)
        except UnavailableError:
            raise
        except RequestError as error:
            raise refusal(f"cannot use the {attachment.kind}: {error}") from error

    def _load(
        self, attachment: Attachment, max_bytes: int, check_wanted: Callable[[], None]
    ) -> bytes:
        # Unlike asyncio.run, closing a loop does not wait for a name server that hangs.
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            task = loop.create_task(self._sources.read(attachment.source, max_bytes))
            wait = partial(asyncio.wait, [task])
            try:
                while not task.done():
                    check_wanted()
                    loop.run_until_complete(wait(timeout=_POLL_SECONDS))
            finally:
                task.cancel()
                loop.run_until_complete(wait())
                loop.run_until_complete(loop.shutdown_asyncgens())
            return task.result()

    def expand(self, rendered: str, visuals: Sequence[Visual]) -> str:
        first, *rest = self._slot.split(rendered)
        if len(rest) != len(visuals):
            raise refusal(
                f"the model's chat template shows {len(rest)} of {len(visuals)} images and "
                "videos; put them in user messages"
            )
        return first + "".join(each.text + after for each, after in zip(visuals, rest, strict=True))

    def place(self, ids: Sequence[int], tiles: Sequence[Tile]) -> list[range]:
        """Each tile's positions in the prompt."""
        runs, start = [], 0
        for is_placeholder, run in groupby(ids, self._encoder.placeholder_ids.__contains__):
            end = start + len(list(run))
            if is_placeholder:
                runs.append(range(start, end))
            start = end
        if list(map(len, runs)) != [tile.tokens for tile in tiles]:
            raise refusal("the prompt's placeholders do not agree with its images and videos")
        return runs

    def encode(
        self,
        ids: Sequence[int],
        tiles: Sequence[Tile],
        salt: bytes,
        check_wanted: Callable[[], None],
    ) -> Media:
        runs = self.place(ids, tiles)
        encoded = self._tower.encode(tiles, salt, check_wanted)
        features = [
            Features(run, values, _digest(tile, values))
            for run, values, tile in zip(runs, encoded, tiles, strict=True)
        ]
        return self._encoder.media(len(ids), tiles, features)


def _digest(tile: Tile, values: NDArray[np.float32]) -> bytes:
    """Covers the features too: the same pixels give others under another processor or torch."""
    digest = hashlib.sha256(tile.digest)
    digest.update(values.data)
    return digest.digest()
