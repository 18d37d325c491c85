"""Whisper's log-mel spectrogram, with the same bits on every machine.

A library's FFT does not promise that, so the transform is a small graph on our own kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from backends.contract.speech import SAMPLE_RATE
from backends.models import ops, portable
from backends.models.encoder import Encoder, EncoderRunner, NamedRows
from backends.models.matrix import Matrix
from backends.speech.samples import FULL_SCALE, Samples
from backends.weights.tensors import from_floats
from scheduler.arithmetic import ceil_div

FRAME_SAMPLES = 400
HOP_SAMPLES = 160
_FREQUENCIES = FRAME_SAMPLES // 2 + 1
_LEAST_POWER = 1e-10
_DECADES_KEPT = 8
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels. Then 27 mels are a factor of 6.4.
_KNEE_HERTZ = 1000
_KNEE_MELS = 15
_LOG_STEP = portable.log(6.4) / 27


def mel_graph(bins: int) -> Encoder:
    """Return the graph from a frame's samples to its power in each mel bin."""
    frames = ops.Input("samples", FRAME_SAMPLES)
    parts = ops.Linear(frames, _matrix("fourier", _windowed_fourier()))
    power = ops.AddParts(ops.Gate(parts, parts, ops.PRODUCT), 2)
    return Encoder({"power": ops.Linear(power, _matrix("mel", _mel_filters(bins)))})


def log_mel(
    runner: EncoderRunner, samples: Samples, frames: int, raise_if_cancelled: Callable[[], None]
) -> NDArray[np.float32]:
    """Return [frame, bin] for samples that are followed by silence up to so many `frames`."""
    signal = np.zeros(frames * HOP_SAMPLES, np.float32)
    signal[: len(samples)] = samples / FULL_SCALE
    centred = np.pad(signal, FRAME_SAMPLES // 2, mode="reflect")
    with_sound = min(frames, ceil_div(len(samples) + FRAME_SAMPLES, HOP_SAMPLES))
    rows = sliding_window_view(centred, FRAME_SAMPLES)[::HOP_SAMPLES][:with_sound]
    power = runner.run({"samples": rows}, raise_if_cancelled)["power"].astype(np.float64)

    decades = np.full((frames, power.shape[1]), -np.inf)
    decades[:with_sound] = portable.logs(np.maximum(power, _LEAST_POWER)) / portable.log(10)
    floor = max(decades.max() - _DECADES_KEPT, portable.log(_LEAST_POWER) / portable.log(10))
    return np.asarray((np.maximum(decades, floor) + 4) / 4, np.float32)


def convolution_inputs(mel: NDArray[np.float32]) -> NamedRows:
    """Arrange a spectrogram as the encoder's inputs `frames.TAP`, with a row for two frames."""
    padded = np.pad(mel, ((1, 1), (0, 0)))
    ones = np.ones((len(mel), 1), np.float32)
    seen = np.hstack([padded[:-2], padded[1:-1], padded[2:], ones])
    seen = np.pad(seen, ((1, 0), (0, 0)))
    return {f"frames.{tap}": seen[tap : tap + len(mel) - 1 : 2] for tap in range(3)}


def _matrix(name: str, values: NDArray[np.float64]) -> Matrix:
    return Matrix(name, (from_floats(values.astype(np.float32)),))


def _windowed_fourier() -> NDArray[np.float64]:
    """Return the rows of the cosines and then of the sines, each under a Hann window."""
    times = np.arange(FRAME_SAMPLES)
    cos, sin = portable.cos_and_sin(times.astype(np.float64) * (2 * math.pi / FRAME_SAMPLES))
    phases = np.outer(np.arange(_FREQUENCIES), times) % FRAME_SAMPLES
    return np.asarray(np.vstack([cos[phases], sin[phases]]) * ((1 - cos) / 2))


def _mel_filters(bins: int) -> NDArray[np.float64]:
    """Return [bin, frequency]: triangles of equal area, evenly spaced on the mel scale."""
    highest = _KNEE_MELS + portable.log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / _LOG_STEP
    corners = np.array([[_hertz(highest * index / (bins + 1))] for index in range(bins + 2)])
    left = corners[:-2]
    middle = corners[1:-1]
    right = corners[2:]
    frequencies = np.arange(_FREQUENCIES) * (SAMPLE_RATE / FRAME_SAMPLES)
    rising = (frequencies - left) / (middle - left)
    falling = (right - frequencies) / (right - middle)
    return np.asarray(np.maximum(0, np.minimum(rising, falling)) * (2 / (right - left)))


def _hertz(mels: float) -> float:
    if mels < _KNEE_MELS:
        return mels * _KNEE_HERTZ / _KNEE_MELS
    return _KNEE_HERTZ * portable.exp(_LOG_STEP * (mels - _KNEE_MELS))
