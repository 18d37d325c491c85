"""Layers that families share, under the tensor names that are usual in transformers.

A layer is its settings. Called with rows and its own weights, it returns its ops.
"""

from backends.models.layers.attention import SLIDING, SelfAttention, layer_windows
from backends.models.layers.blocks import DecoderBuilder, Layer, PreNormBlock, language_model
from backends.models.layers.classic import dense, is_approximate_gelu, layer_norm
from backends.models.layers.mlp import GatedMlp, MixtureOfExperts, activation_of
from backends.models.layers.prediction import prediction_layer
from backends.models.layers.recurrent import GatedDeltaNet, taps_of
from backends.models.layers.vision import VisionBlock, embed_patches, embed_positions

__all__ = [
    "SLIDING",
    "DecoderBuilder",
    "GatedDeltaNet",
    "GatedMlp",
    "Layer",
    "MixtureOfExperts",
    "PreNormBlock",
    "SelfAttention",
    "VisionBlock",
    "activation_of",
    "dense",
    "embed_patches",
    "embed_positions",
    "is_approximate_gelu",
    "language_model",
    "layer_norm",
    "layer_windows",
    "prediction_layer",
    "taps_of",
]
