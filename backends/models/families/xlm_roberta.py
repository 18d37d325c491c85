"""XLM-RoBERTa: BERT, with positions that start after the padding's. Its GGUF files are BERT's."""

from __future__ import annotations

from typing import Any

from backends.models.decoder import Decoder
from backends.models.families import bert
from backends.models.family import Family
from backends.models.weights import Weights


def build(config: Any, weights: Weights) -> Decoder:
    return bert.build(config, weights, config.pad_token_id + 1)


FAMILY = Family(build, is_bidirectional=True)
