"""The operations that models are written in.

Making an op computes nothing: a model is a graph of ops, which each runner carries out in its own
way. An op stands for its result, which is float rows of one width. Any op takes any op's result.
What has no meaning, such as a sum of two widths, raises `ValueError` where it is written.
"""

from backends.models.ops.attention import (
    Attention,
    CrossAttention,
    DistanceBias,
    HeadNorms,
    PickRuns,
    QueryGrowth,
    SharedAttention,
    Sinks,
)
from backends.models.ops.base import Add, Op, PoolingMode, Select, Shape, SumOverRanks
from backends.models.ops.columns import AddParts, Columns, Concat, PartTotals, repeated
from backends.models.ops.encoding import FullAttention, Input, LookUp, MergeRows, Standardise
from backends.models.ops.products import Combine, ExpertDispatch, HeadLinear, Linear, SigmoidRouting
from backends.models.ops.recurrent import (
    Convolve,
    DeltaRule,
    MatrixMemory,
    Recurrent,
    SelectiveScan,
)
from backends.models.ops.rowwise import (
    PRODUCT,
    SIGMOID,
    SILU,
    Activation,
    ApplyFeatures,
    Clamp,
    Embed,
    Gate,
    Gelu,
    HeadNorm,
    LayerNorm,
    NgramEmbed,
    PartNorm,
    RmsNorm,
    RowGate,
    Scale,
    Sigmoid,
    SignedRoot,
    SoftCap,
    scaled,
)
from backends.models.ops.stateful import Stateful

__all__ = [
    "PRODUCT",
    "SIGMOID",
    "SILU",
    "Activation",
    "Add",
    "AddParts",
    "ApplyFeatures",
    "Attention",
    "Clamp",
    "Columns",
    "Combine",
    "Concat",
    "Convolve",
    "CrossAttention",
    "DeltaRule",
    "DistanceBias",
    "Embed",
    "ExpertDispatch",
    "FullAttention",
    "Gate",
    "Gelu",
    "HeadLinear",
    "HeadNorm",
    "HeadNorms",
    "Input",
    "LayerNorm",
    "Linear",
    "LookUp",
    "MatrixMemory",
    "MergeRows",
    "NgramEmbed",
    "Op",
    "PartNorm",
    "PartTotals",
    "PickRuns",
    "PoolingMode",
    "QueryGrowth",
    "Recurrent",
    "RmsNorm",
    "RowGate",
    "Scale",
    "Select",
    "SelectiveScan",
    "Shape",
    "SharedAttention",
    "Sigmoid",
    "SigmoidRouting",
    "SignedRoot",
    "Sinks",
    "SoftCap",
    "Standardise",
    "Stateful",
    "SumOverRanks",
    "repeated",
    "scaled",
]
