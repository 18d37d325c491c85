"""Decodes each image or video in a process of its own: codecs are native code, and can crash."""

from __future__ import annotations

import json
import math
import os
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from backends.contract.errors import RequestError
from backends.isolation.forker import ChildEndedError, Forker
from backends.vision.images import decode_image
from backends.vision.limits import MediaLimits
from backends.vision.tiles import Clip
from backends.vision.video import sample_video

# Of each kind. A decoded image can take hundreds of megabytes until it is scaled down.
_AT_ONCE = 2
# A child's limit on memory.
_BASE_BYTES = 2 << 30
_BYTES_PER_PIXEL = 40


class MediaDecoder:
    """Forks a child for each file, with limits on its memory and CPU time."""

    def __init__(self, limits: MediaLimits) -> None:
        memory = _BASE_BYTES + _BYTES_PER_PIXEL * limits.pixels
        self._forker = Forker(__name__, lambda: limits, memory)
        # A video has its own limit on the clock; FFmpeg may use every core until then.
        self._cpu_seconds = 1 + limits.video_seconds * (os.cpu_count() or 1)
        self.turns = {kind: threading.Semaphore(_AT_ONCE) for kind in ("image", "video")}

    def decode(self, kind: str, data: bytes, raise_if_cancelled: Callable[[], None]) -> Clip:
        """Decode a file of the kind "image" or "video" in a new child process."""
        child = self._forker.fork()
        try:
            reply = child.ask((kind, data), self._cpu_seconds, raise_if_cancelled)
        except ChildEndedError as error:
            cause = "took too long" if error.out_of_time else "failed"
            raise RequestError(f"decoding the file {cause}") from None
        finally:
            child.close()
        return _unpack(reply)

    def close(self) -> None:
        self._forker.close()


def prepare(limits: MediaLimits) -> Callable[[tuple[str, bytes]], bytes]:
    """Return the function that a `Forker`'s child answers with."""
    return partial(_answer, limits)


def _answer(limits: MediaLimits, question: tuple[str, bytes]) -> bytes:
    kind, data = question
    if kind == "video":
        return _pack(sample_video(data, limits))
    image = decode_image(data, limits.pixels)
    return _pack(Clip([np.asarray(image)], [0]))


def _pack(clip: Clip) -> bytes:
    """Write a line of JSON with the frames' shapes and times, and then their pixels."""
    shapes = [frame.shape for frame in clip.frames]
    header = json.dumps([shapes, clip.times]) + "\n"
    return b"".join([header.encode(), *(frame.data for frame in clip.frames)])


def _unpack(packed: bytes) -> Clip:
    offset = packed.index(b"\n") + 1
    shapes, times = json.loads(packed[:offset])
    frames = []
    for shape in shapes:
        frame = np.frombuffer(packed, np.uint8, math.prod(shape), offset).reshape(shape)
        frames.append(frame)
        offset += frame.nbytes
    return Clip(frames, times)
