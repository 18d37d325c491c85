"""The operations that models are written in.

Making an op computes nothing: a model is a graph of ops, which each runner carries out in its own
way. An op stands for its result, which is float rows of one width. Any op takes any op's result.
What has no meaning, such as a sum of two widths, raises `ValueError` where it is written.
"""

from backends.models.ops.attention import Attention, HeadNorms, QueryGrowth, SharedAttention, Sinks
from backends.models.ops.base import Add, Op, PoolingMode, Select, Shape, SumOverRanks
from backends.models.ops.encoding import FullAttention, Input, MergeRows
from backends.models.ops.products import Combine, ExpertDispatch, Linear
from backends.models.ops.recurrent import Convolve, DeltaRule, Recurrent
from backends.models.ops.rowwise import (
    SILU,
    Activation,
    ApplyFeatures,
    Embed,
    Gate,
    Gelu,
    HeadNorm,
    LayerNorm,
    RmsNorm,
    RowGate,
    Scale,
    Sigmoid,
    SoftCap,
    scaled,
)
from backends.models.ops.stateful import Stateful

__all__ = [
    "SILU",
    "Activation",
    "Add",
    "ApplyFeatures",
    "Attention",
    "Combine",
    "Convolve",
    "DeltaRule",
    "Embed",
    "ExpertDispatch",
    "FullAttention",
    "Gate",
    "Gelu",
    "HeadNorm",
    "HeadNorms",
    "Input",
    "LayerNorm",
    "Linear",
    "MergeRows",
    "Op",
    "PoolingMode",
    "QueryGrowth",
    "Recurrent",
    "RmsNorm",
    "RowGate",
    "Scale",
    "Select",
    "Shape",
    "SharedAttention",
    "Sigmoid",
    "Sinks",
    "SoftCap",
    "Stateful",
    "SumOverRanks",
    "scaled",
]
