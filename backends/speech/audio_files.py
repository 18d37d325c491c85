"""Decodes each audio file in a process of its own: codecs are native code, and can crash."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import av
import numpy as np

from backends.contract.errors import RequestError
from backends.contract.speech import SAMPLE_RATE
from backends.isolation.forker import ChildEndedError, Forker
from backends.speech.samples import Samples, to_samples

# FFmpeg also knows playlists, which would have it open files and URLs of the client's choice.
_CONTAINERS = {
    "format_whitelist": "wav,aiff,caf,amr,mp3,aac,flac,ogg,mov,matroska,mpeg,mpegts,avi,flv,asf",
    "protocol_whitelist": "none",
}
_MOST_DAMAGED = 0.1
_SHORTEST_GAP_SECONDS = 0.1
_BYTES_OF_A_SECOND = 2 * SAMPLE_RATE
_AT_ONCE = 2
# A child's limits: a base, and a part for each second that a recording may last.
_BASE_BYTES = 2 << 30
_MEMORY_PER_SECOND = 4 * _BYTES_OF_A_SECOND
_BASE_CPU_SECONDS = 10
_CPU_SECONDS_PER_SECOND = 0.02


class DecodedAudio(NamedTuple):
    samples: Samples
    # Whether some packets could not be decoded.
    is_damaged: bool


class AudioDecoder:
    """Forks a child for each file, with limits on its memory and CPU time."""

    def __init__(self, most_seconds: int) -> None:
        memory = _BASE_BYTES + _MEMORY_PER_SECOND * most_seconds
        self._forker = Forker(__name__, lambda: most_seconds, memory)
        self._cpu_seconds = _BASE_CPU_SECONDS + _CPU_SECONDS_PER_SECOND * most_seconds
        self._turns = threading.Semaphore(_AT_ONCE)

    def decode(self, data: bytes, raise_if_cancelled: Callable[[], None]) -> DecodedAudio:
        with self._turns:
            raise_if_cancelled()
            child = self._forker.fork()
            try:
                reply = child.ask(data, self._cpu_seconds, raise_if_cancelled)
            except ChildEndedError as error:
                cause = "took too long" if error.out_of_time else "failed"
                raise RequestError(f"decoding the file {cause}", param="file") from None
            finally:
                child.close()
        return unpack(reply)

    def close(self) -> None:
        self._forker.close()


def unpack(reply: bytes) -> DecodedAudio:
    return DecodedAudio(np.frombuffer(reply, np.int16, len(reply) // 2), bool(reply[-1]))


def prepare(most_seconds: int) -> Callable[[bytes], bytes]:
    """Return the function that a `Forker`'s child answers with."""
    return partial(decode_audio, most_seconds=most_seconds)


def decode_audio(data: bytes, most_seconds: int) -> bytes:
    """Return the `Samples` of a file's first audio stream, and then a byte for `is_damaged`."""
    try:
        with _open(data) as container:
            if not container.streams.audio:
                raise RequestError("the file has no sound", param="file")
            _check_duration(_seconds_of_packets(container), most_seconds)
        with _open(data) as container:
            return _samples(container, most_seconds)
    except (av.FFmpegError, ValueError) as error:
        message = "the file is no WAV, MP3, M4A, FLAC, Ogg or WebM recording, or is broken"
        raise RequestError(message, param="file") from error


def _open(data: bytes) -> Any:
    return av.open(io.BytesIO(data), "r", container_options=_CONTAINERS, metadata_errors="ignore")


def _check_duration(seconds: float, most_seconds: int) -> None:
    if seconds > most_seconds:
        limit = f"{most_seconds} seconds (media.audio_seconds)"
        raise RequestError(f"the recording is longer than the limit of {limit}", param="file")


def _seconds_of_packets(container: Any) -> float:
    """Add up the packets' durations. Headers often lack the total, and decoding takes long."""
    stream = container.streams.audio[0]
    ticks = sum(packet.duration or 0 for packet in container.demux(stream))
    return float(ticks * stream.time_base)


def _samples(container: Any, most_seconds: int) -> bytes:
    """Decode a stream as a player would: a damaged packet is silence, and sound keeps its time."""
    mixer = _Mixer(most_seconds)
    start = (container.start_time or 0) / av.time_base
    packets = 0
    damaged = 0
    for packet in container.demux(container.streams.audio[0]):
        packets += 1
        try:
            frames = packet.decode()
        except av.FFmpegError:
            damaged += 1
            continue
        for frame in frames:
            mixer.add(frame, 0 if frame.time is None else frame.time - start)
    mixer.flush()
    if damaged > packets * _MOST_DAMAGED:
        raise RequestError(
            f"the file is broken in {damaged} of its {packets} packets", param="file"
        )
    if not mixer.samples:
        raise RequestError("the file has no sound", param="file")
    mixer.samples.append(damaged > 0)
    return bytes(mixer.samples)


class _Mixer:
    """Collects frames of any rate and any channels as `Samples`."""

    def __init__(self, most_seconds: int) -> None:
        self.samples = bytearray()
        self._most_seconds = most_seconds
        self._form: tuple[object, ...] = ()
        self._resampler = av.AudioResampler()

    def add(self, frame: Any, seconds: float) -> None:
        """Append a frame, after silence if its time is well past the end so far."""
        form = (frame.format.name, frame.layout.name, frame.sample_rate)
        if form != self._form:
            # Files that have been joined may change it.
            self.flush()
            self._form = form
            self._resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
        gap = seconds - len(self.samples) / _BYTES_OF_A_SECOND
        if gap > _SHORTEST_GAP_SECONDS:
            _check_duration(seconds, self._most_seconds)
            self.samples += np.zeros(round(gap * SAMPLE_RATE), np.int16).data
        self._append(frame)

    def flush(self) -> None:
        self._append(None)

    def _append(self, frame: Any) -> None:
        for resampled in self._resampler.resample(frame):
            # FFmpeg's own downmix needs to know where each loudspeaker stands.
            by_channel = resampled.to_ndarray().reshape(resampled.samples, -1)
            self.samples += to_samples(by_channel.mean(axis=1)).data
        # Packets may hold more than they say.
        _check_duration(len(self.samples) / _BYTES_OF_A_SECOND, self._most_seconds)
