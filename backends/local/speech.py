"""Loads the parts of a speech model beside its decoder, and starts its transcriptions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import NoReturn

from backends.contract.errors import StartupError, WrongTaskError
from backends.contract.memory import ModelPart
from backends.contract.request import GenerationRequest
from backends.contract.speech import DAMAGED_PACKETS
from backends.devices.encoders import place_encoder
from backends.models.source import ModelSource
from backends.runtime.cross_cache import CrossCache
from backends.runtime.ledger import LEDGER
from backends.runtime.options import LocalOptions
from backends.speech.encoder import AudioEncoder
from backends.speech.model import SpeechModel
from backends.speech.reader import WindowReader
from backends.speech.recording import Recording
from backends.speech.spectrogram import mel_graph


class AudioPlacement:
    """The runners that have been chosen for the audio encoder, with nothing loaded yet."""

    def __init__(self, source: ModelSource, options: LocalOptions, device: str) -> None:
        self._source = source
        self._encoder = place_encoder("audio encoder", source.audio_encoder, options, device)
        # It needs float32, and takes milliseconds.
        spectrogram = mel_graph(source.config.num_mel_bins)
        self._spectrogram = place_encoder("spectrogram", spectrogram, options, "cpu")
        self.weights: ModelPart = self._encoder.weights

    def load(self, cache: CrossCache, resources: ExitStack) -> AudioEncoder:
        positions = self._source.audio_positions.floats()
        encoder = AudioEncoder(self._spectrogram.load(), self._encoder.load(), positions, cache)
        resources.callback(encoder.close)
        if self.weights.memory is LEDGER:
            LEDGER.book(encoder, self.weights.size, untouched=lambda: 0)
            resources.callback(LEDGER.release, encoder)
        return encoder


class Transcriber:
    """Stands where other models have the builder of their sequences."""

    template = None
    vision = None

    def __init__(self, model: SpeechModel, most_seconds: int) -> None:
        if not find_spec("av"):
            raise StartupError("a speech model needs PyAV, which the extra `speech` installs")
        from backends.speech.audio_files import AudioDecoder

        self.tokenizer = model.vocabulary.tokenizer
        self._model = model
        self._files = AudioDecoder(most_seconds)

    def start(
        self, request: GenerationRequest, raise_if_cancelled: Callable[[], None]
    ) -> Recording:
        """Check a request, and decode its file. It blocks."""
        assert request.transcription is not None
        reader = WindowReader(self._model, request, raise_if_cancelled)
        samples, is_damaged = self._files.decode(request.transcription.audio, raise_if_cancelled)
        if is_damaged:
            request.sender.ignored.add(DAMAGED_PACKETS)
        request.sender.allowance.hold(samples.nbytes)
        return Recording(samples, request, reader, self._model.encoder, raise_if_cancelled)

    def sequences(self, request: GenerationRequest, *_: object) -> NoReturn:
        raise WrongTaskError(request.task)

    def close(self) -> None:
        self._files.close()
