"""The ops on a CPU. Evaluating one records its kernels in a program; nothing runs yet."""

from __future__ import annotations

from functools import partial

from backends.cpu.ops import (
    attention,
    cross_attention,
    elementwise,
    encoding,
    experts,
    indexer,
    linear,
    parts,
    recurrent,
    rowwise,
)
from backends.cpu.ops.recorder import DecoderRecorder, Recorder
from backends.cpu.rows import Rows
from backends.models import ops
from backends.runtime.evaluation import Handlers

_IN_ANY_GRAPH: Handlers[Rows] = {
    ops.Add: elementwise.add,
    ops.Clamp: elementwise.clamp,
    ops.Combine: experts.combine,
    ops.ExpertDispatch: experts.dispatch,
    ops.Gate: elementwise.gate,
    ops.Gelu: elementwise.gelu,
    ops.HeadNorm: rowwise.norm_heads,
    ops.LayerNorm: rowwise.layer_norm,
    ops.Linear: linear.linear,
    ops.RmsNorm: rowwise.norm,
    ops.Scale: elementwise.scale,
    ops.Sigmoid: elementwise.sigmoid,
    ops.SoftCap: elementwise.cap,
    ops.SignedRoot: elementwise.signed_root,
    ops.Standardise: encoding.standardise,
    ops.AddParts: parts.add_parts,
    ops.Columns: parts.columns,
    ops.Concat: parts.concat,
    ops.HeadLinear: linear.linear,
    ops.PartNorm: parts.part_norm,
    ops.PartTotals: parts.part_totals,
    ops.RowGate: parts.row_gate,
}
_IN_A_DECODER: Handlers[Rows] = {
    **_IN_ANY_GRAPH,
    ops.ApplyFeatures: rowwise.apply_features,
    ops.Attention: attention.attend,
    ops.Convolve: recurrent.convolve,
    ops.CrossAttention: cross_attention.attend,
    ops.DeltaRule: recurrent.delta_rule,
    ops.Embed: rowwise.embed,
    ops.Input: rowwise.given_rows,
    ops.Linear: linear.adapted_linear,
    ops.NgramEmbed: rowwise.embed_ngrams,
    ops.PickRuns: indexer.pick_runs,
    ops.SelectiveScan: recurrent.selective_scan,
    ops.SharedAttention: attention.attend_again,
    ops.SumOverRanks: rowwise.sum_over_ranks,
}
_IN_AN_ENCODER: Handlers[Rows] = {
    **_IN_ANY_GRAPH,
    ops.FullAttention: encoding.attend,
    ops.LookUp: encoding.look_up,
    ops.MergeRows: encoding.merge_rows,
}


def decoder_handlers(recorder: DecoderRecorder) -> Handlers[Rows]:
    return {kind: partial(handler, recorder) for kind, handler in _IN_A_DECODER.items()}


def encoder_handlers(recorder: Recorder) -> Handlers[Rows]:
    return {kind: partial(handler, recorder) for kind, handler in _IN_AN_ENCODER.items()}
