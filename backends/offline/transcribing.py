"""Transcribes a recording without a server."""

from __future__ import annotations

import io
import os
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from backends.contract.speech import SAMPLE_RATE
from backends.speech.samples import to_samples

if TYPE_CHECKING:
    from backends.local.model import LocalModel

Audio: TypeAlias = str | os.PathLike[str] | bytes | ArrayLike
_PROGRESS_AFTER_SECONDS = 2
_BAR = "{percentage:3.0f}%|{bar}| {n:.0f} of {total:.0f} s of sound [{elapsed}<{remaining}]"


def audio_file(audio: Audio) -> bytes:
    """Return the bytes of a file, given those, its path, or floats at `SAMPLE_RATE`."""
    if isinstance(audio, bytes):
        return audio
    if isinstance(audio, str | os.PathLike):
        try:
            return Path(audio).read_bytes()
        except OSError as error:
            raise RequestError(f"cannot read {audio}: {error.strerror}", param="file") from error
    return _wav_of(np.asarray(audio))


def _wav_of(values: np.ndarray[Any, Any]) -> bytes:
    if values.ndim != 1 or values.dtype.kind != "f" or not np.isfinite(values).all():
        message = (
            f"audio must be a path, a file's bytes, or one channel of floats at {SAMPLE_RATE} Hz"
        )
        raise RequestError(message, param="file")
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(2)
        wav.setframerate(SAMPLE_RATE)
        wav.writeframes(to_samples(values).tobytes())
    return file.getvalue()


def transcribe(model: LocalModel, request: GenerationRequest, *, progress: bool) -> Iterator[Delta]:
    """Yield a transcription's deltas. With `progress`, a long one shows a bar."""
    stopped = False

    def raise_if_cancelled() -> None:
        if stopped:
            raise RequestError("the transcription was cancelled")

    recording = model.transcriber.start(request, raise_if_cancelled)
    hidden = not progress
    bar = tqdm(
        total=recording.duration, delay=_PROGRESS_AFTER_SECONDS, disable=hidden, bar_format=_BAR
    )
    try:
        while not recording.is_finished:
            for delta in recording.advance():
                assert delta.speech is not None
                bar.update(min(delta.speech.position, recording.duration) - bar.n)
                yield delta
    finally:
        # After Ctrl-C, this stops the encoder's thread.
        stopped = True
        bar.close()
