"""The ops on a GPU. Each handler takes the `Launcher`, the op and its inputs' rows."""

from __future__ import annotations

from functools import partial

from backends.cuda.merging import Part, Products
from backends.cuda.ops import cross_attention, encoding, indexer, parts, products, rowwise, stateful
from backends.cuda.ops.launcher import DecoderLauncher, Launcher, Rows
from backends.models import ops
from backends.runtime.evaluation import Handlers

_IN_ANY_GRAPH: Handlers[Rows] = {
    ops.Add: rowwise.add,
    ops.Clamp: rowwise.clamp,
    ops.Combine: products.combine,
    ops.ExpertDispatch: products.dispatch,
    ops.Gate: rowwise.gate,
    ops.Gelu: rowwise.gelu,
    ops.HeadNorm: rowwise.norm,
    ops.LayerNorm: rowwise.norm,
    ops.Linear: products.linear,
    ops.RmsNorm: rowwise.norm,
    ops.Scale: rowwise.scale,
    ops.Sigmoid: rowwise.sigmoid,
    ops.SoftCap: rowwise.soft_cap,
    ops.RowGate: rowwise.row_gate,
    ops.SignedRoot: rowwise.signed_root,
    ops.Standardise: encoding.standardise,
    ops.AddParts: parts.add_parts,
    ops.Columns: parts.columns,
    ops.Concat: parts.concat,
    ops.HeadLinear: products.head_linear,
    ops.PartNorm: rowwise.norm,
    ops.PartTotals: parts.part_totals,
    Part: products.part,
    Products: products.linear,
}
_IN_A_DECODER: Handlers[Rows] = {
    **_IN_ANY_GRAPH,
    ops.ApplyFeatures: rowwise.apply_features,
    ops.Attention: stateful.attend,
    ops.Convolve: stateful.convolve,
    ops.CrossAttention: cross_attention.attend,
    ops.DeltaRule: stateful.update_matrices,
    ops.Embed: rowwise.embed,
    ops.Linear: products.adapted_linear,
    ops.NgramEmbed: rowwise.embed_ngrams,
    ops.PickRuns: indexer.pick_runs,
    ops.SelectiveScan: stateful.update_matrices,
    ops.SharedAttention: stateful.attend_again,
    ops.SumOverRanks: rowwise.sum_over_ranks,
    Products: products.adapted_linear,
}
_IN_AN_ENCODER: Handlers[Rows] = {
    **_IN_ANY_GRAPH,
    ops.FullAttention: encoding.attend,
    ops.LookUp: encoding.look_up,
    ops.MergeRows: encoding.merge_rows,
}


def decoder_handlers(launcher: DecoderLauncher) -> Handlers[Rows]:
    return {kind: partial(handler, launcher) for kind, handler in _IN_A_DECODER.items()}


def encoder_handlers(launcher: Launcher) -> Handlers[Rows]:
    return {kind: partial(handler, launcher) for kind, handler in _IN_AN_ENCODER.items()}
