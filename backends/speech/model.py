"""What all transcriptions by one loaded model share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backends.contract.errors import StartupError
from backends.contract.speech import SAMPLE_RATE
from backends.models.ops import CrossAttention
from backends.models.source import ModelSource
from backends.speech.encoder import AudioEncoder
from backends.speech.rules import TimestampRules
from backends.speech.spectrogram import FRAME_SAMPLES, HOP_SAMPLES
from backends.speech.vocabulary import Vocabulary
from scheduler.thread import EngineThread

_PREPROCESSING = {
    "sampling_rate": SAMPLE_RATE,
    "n_fft": FRAME_SAMPLES,
    "hop_length": HOP_SAMPLES,
    "padding_value": 0,
    "dither": 0,
}


@dataclass(frozen=True)
class AlignmentHead:
    """A head of cross-attention that follows the sound."""

    layer: int
    columns: slice


class SpeechModel:
    def __init__(
        self, source: ModelSource, context_length: int, encoder: AudioEncoder, engine: EngineThread
    ) -> None:
        if source.tokenizer is None:
            raise StartupError("a speech model needs its tokenizer")
        _check_preprocessing(source.processor_configs.get("preprocessor_config.json", {}))
        # Older checkpoints have these settings in their config.
        generation = {**source.config.to_dict(), **source.generation_config}
        layers = source.decoder.ops_of_type(CrossAttention)
        self.encoder = encoder
        self.engine = engine
        self.context_length = context_length
        self.width = layers[0].width
        self.vocabulary = Vocabulary(source.tokenizer, source.decoder.vocabulary, generation)
        self.rules = TimestampRules(self.vocabulary, generation)
        self.alignment_heads = _alignment_heads(generation.get("alignment_heads") or (), layers)


def _check_preprocessing(config: Mapping[str, Any]) -> None:
    for name, value in _PREPROCESSING.items():
        if config.get(name, value) != value:
            raise StartupError(f"the preprocessor's {name} must be {value}, not {config[name]}")


def _alignment_heads(
    listed: Sequence[Sequence[int]], layers: Sequence[CrossAttention]
) -> list[AlignmentHead]:
    """Return the listed heads, or none if they are another model's, as a distilled one's may be."""
    heads = []
    for layer, head in listed:
        if layer >= len(layers) or head >= layers[layer].heads:
            return []
        size = layers[layer].head_dim
        heads.append(AlignmentHead(layer, slice(head * size, (head + 1) * size)))
    return heads
