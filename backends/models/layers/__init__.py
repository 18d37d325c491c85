"""Layers that families share, under the tensor names that are usual in transformers.

A layer is its settings. Called with rows and its own weights, it returns its ops.
"""

from backends.models.layers.attention import SLIDING, SelfAttention, layer_windows
from backends.models.layers.blocks import Ends, Layer, PreNormBlock, language_model
from backends.models.layers.mlp import GatedMlp, MixtureOfExperts, activation_of
from backends.models.layers.recurrent import GatedDeltaNet, taps_of

__all__ = [
    "SLIDING",
    "Ends",
    "GatedDeltaNet",
    "GatedMlp",
    "Layer",
    "MixtureOfExperts",
    "PreNormBlock",
    "SelfAttention",
    "activation_of",
    "language_model",
    "layer_windows",
    "taps_of",
]
