"""GLM-4.7-Flash: DeepSeek V3's layers, and its GGUF architecture."""

from __future__ import annotations

from typing import Any

from backends.models.decoder import Decoder
from backends.models.families import deepseek_v3
from backends.models.family import Family
from backends.models.layers import LatentAttention
from backends.models.weights import Weights


def build(config: Any, weights: Weights) -> Decoder:
    are_dense = [kind != "sparse" for kind in config.mlp_layer_types]
    return deepseek_v3.decoder_of(config, weights, LatentAttention.of(config), are_dense)


FAMILY = Family(build)
