"""Layers that families share, under the tensor names that are usual in transformers.

A layer is its settings. Called with rows and its own weights, it returns its ops.
"""

from backends.models.layers.attention import FULL, SLIDING, SelfAttention, layer_windows
from backends.models.layers.blocks import (
    DecoderBuilder,
    Layer,
    PreNormBlock,
    SandwichBlock,
    language_model,
)
from backends.models.layers.classic import dense, is_approximate_gelu, layer_norm
from backends.models.layers.latent_attention import LatentAttention
from backends.models.layers.mlp import (
    SQUARED_RELU,
    GatedMlp,
    MixtureOfExperts,
    SigmoidRouter,
    WithSharedExpert,
    activation_of,
)
from backends.models.layers.pooling import pool, retrieval_of
from backends.models.layers.prediction import prediction_layer
from backends.models.layers.recurrent import GatedDeltaNet, Mamba2, check_mamba, taps_of
from backends.models.layers.streams import NgramMemory, Streams
from backends.models.layers.vision import (
    VisionAttention,
    VisionBlock,
    average_rows,
    embed_patches,
    embed_positions,
    find_scope,
    siglip,
)

__all__ = [
    "FULL",
    "SLIDING",
    "SQUARED_RELU",
    "DecoderBuilder",
    "GatedDeltaNet",
    "GatedMlp",
    "LatentAttention",
    "Layer",
    "Mamba2",
    "MixtureOfExperts",
    "NgramMemory",
    "PreNormBlock",
    "SandwichBlock",
    "SelfAttention",
    "SigmoidRouter",
    "Streams",
    "VisionAttention",
    "VisionBlock",
    "WithSharedExpert",
    "activation_of",
    "average_rows",
    "check_mamba",
    "dense",
    "embed_patches",
    "embed_positions",
    "find_scope",
    "is_approximate_gelu",
    "language_model",
    "layer_norm",
    "layer_windows",
    "pool",
    "prediction_layer",
    "retrieval_of",
    "siglip",
    "taps_of",
]
