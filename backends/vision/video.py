"""Samples a video's frames evenly, decoding only what leads up to them."""

from __future__ import annotations

import io
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any

import av
import numpy as np
from PIL import Image

from backends.contract.errors import RequestError
from backends.vision.images import check_pixels
from backends.vision.limits import MediaLimits
from backends.vision.tiles import Clip, Pixels

# FFmpeg also knows playlists, which would have it open files and URLs of the client's choice.
_CONTAINERS = {"format_whitelist": "mov,matroska", "protocol_whitelist": "none"}
# Larger frames are scaled down as they are decoded, to bound a clip's memory.
_LONGEST_EDGE = 2048


def sample_video(data: bytes, limits: MediaLimits) -> Clip:
    """Decode up to `limits.video_frames` frames, evenly spaced from the first to the last."""
    deadline = time.monotonic() + limits.video_seconds

    def check() -> None:
        if time.monotonic() > deadline:
            message = f"decoding took longer than the limit of {limits.video_seconds:g} seconds"
            message += " (media.video_seconds)"
            raise RequestError(message)

    # Opening already decodes a little, and frames may be larger than their header says.
    decoding = {"max_pixels": str(min(2 * limits.pixels, 2**31 - 1))}
    try:
        with av.open(
            io.BytesIO(data),
            "r",
            options=decoding,
            container_options=_CONTAINERS,
            metadata_errors="ignore",
        ) as container:
            stream = container.streams.video[0]
            check_pixels(stream.codec_context.width, stream.codec_context.height, limits.pixels)
            stream.codec_context.options = dict(decoding)
            return _sample(container, stream, limits, check)
    except RequestError:
        raise
    except Exception as error:  # FFmpeg's errors, and whatever a file without frames leads to.
        message = (
            f"the file is no MP4, MOV, WebM or MKV video, is broken, "
            f"or exceeds the limit of {limits.pixels} pixels (media.pixels)"
        )
        raise RequestError(message) from error


def _sample(container: Any, stream: Any, limits: MediaLimits, check: Callable[[], None]) -> Clip:
    stamps, keyframes = _index(container, stream, check)
    count = min(limits.video_frames, len(stamps))
    picks = np.linspace(0, len(stamps) - 1, count).round()
    clip = Clip(frames=[], times=[])
    decoded: Iterator[Any] = iter(())
    # The time stamp of the frame that was decoded last.
    position = None
    for pick in picks:
        wanted = stamps[int(pick)]
        if position is not None and position >= wanted:
            continue
        keyframe = keyframes[max(0, bisect_right(keyframes, wanted) - 1)]
        if position is None or keyframe > position:
            container.seek(keyframe, stream=stream)
            decoded = container.decode(stream)
        for frame in decoded:
            check()
            check_pixels(frame.width, frame.height, limits.pixels)
            position = frame.pts
            if position >= wanted:
                clip.frames.append(_upright(frame))
                clip.times.append(float((position - stamps[0]) * stream.time_base))
                break
    if not clip.frames:
        raise RequestError("the video has no frame that can be decoded")
    return clip


def _index(container: Any, stream: Any, check: Callable[[], None]) -> tuple[list[int], list[int]]:
    """Return the time stamps of all frames, and those of the keyframes.

    Headers often lack or misstate the count of frames, and reading the packets is cheap.
    """
    stamps = set()
    keyframes = []
    for packet in container.demux(stream):
        check()
        if packet.pts is None:
            continue
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        if not packet.is_discard:
            stamps.add(packet.pts)
    return sorted(stamps), sorted(keyframes)


def _upright(frame: Any) -> Pixels:
    image: Image.Image = frame.to_image()
    image.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
    if frame.rotation:
        image = image.rotate(frame.rotation, expand=True)
    return np.asarray(image)
