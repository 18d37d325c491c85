"""Qwen4's text: Qwen3.5's layers on several residual streams.

Its attention sees only the runs of positions that an indexer picks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from backends.contract.errors import UnsupportedModelError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.families import qwen3_5
from backends.models.families.qwen3 import normed_attention
from backends.models.family import Family, text_config
from backends.models.layers import DecoderBuilder, GatedMlp, Layer, SelfAttention, Streams
from backends.models.ops import Linear, Op, RmsNorm
from backends.models.weights import Weights, parts_of
from backends.weights.quantising import Precision
from backends.weights.tensors import from_floats
from scheduler.config import BLOCK_SIZE


def _picks(config: Any, attention: SelfAttention, rows: Op, weights: Weights) -> ops.PickRuns:
    size = config.indexer_head_dim
    widths = {"q_proj": config.indexer_n_heads * size, "k_proj": size}
    weights = weights.split_if_fused(**parts_of("index_qk_proj", **widths))
    # Like a router's, its errors change what is chosen.
    raw_queries, raw_keys = (
        Linear(rows, weights.matrix(name, width, rows.width, least=Precision.HIGH))
        for name, width in widths.items()
    )

    run = config.indexer_compress_ratio
    mean_of_run = (from_floats(np.full(size, 1 / run, np.float32)),) * run
    epsilon = config.rms_norm_eps
    queries = ops.HeadNorm(raw_queries, weights.norm("q_layernorm", size), epsilon)
    keys = RmsNorm(ops.Convolve(raw_keys, mean_of_run), weights.norm("k_layernorm", size), epsilon)
    assert attention.rope is not None
    return ops.PickRuns(queries, keys, attention.rope, run, config.indexer_budget // run)


def _mixers(config: Any, weights: Weights) -> list[Layer]:
    """Return each block's mixer, which takes the weights of the whole block."""
    if not config.indexer_compress_ratio or BLOCK_SIZE % config.indexer_compress_ratio:
        ratio = config.indexer_compress_ratio
        raise UnsupportedModelError(f"the indexer_compress_ratio {ratio} must divide {BLOCK_SIZE}")
    attention = normed_attention(config, weights, partial_rope=True)
    gate = ops.SIGMOID if config.output_gate_type == "sigmoid" else ops.SILU
    delta = replace(qwen3_5.delta_net(config), output_gate=gate)

    def attend(rows: Op, weights: Weights) -> Op:
        picks = _picks(config, attention, rows, weights / "self_attn.indexer")
        return qwen3_5.gated(attention, rows, weights / "self_attn", picks)

    def recur(rows: Op, weights: Weights) -> Op:
        return delta(rows, weights / "linear_attn")

    return [recur if kind == "linear_attention" else attend for kind in config.layer_types]


def streams_of(config: Any) -> Streams:
    return Streams(config.hc_count, config.hc_lowrank, config.rms_norm_eps)


def decoder_of(config: Any, weights: Weights, mlp: Layer, memories: Mapping[int, Layer]) -> Decoder:
    """Return the decoder with this MLP. `memories` has what comes first in some of the blocks."""
    streams = streams_of(config)
    builder = DecoderBuilder(config, replace(weights, norm_offset=1))
    rows = ops.repeated(builder.embed(), streams.count)
    for index, mixer in enumerate(_mixers(config, weights)):
        block = builder.body / f"layers.{index}"
        if index in memories:
            rows = memories[index](rows, block / "ple")
        mean, gates = streams.split(rows, block / "attn_hyper_connection")
        rows = streams.add(rows, mixer(mean, block), gates)
        mean, gates = streams.split(rows, block / "mlp_hyper_connection")
        rows = streams.add(rows, mlp(mean, block / "mlp"), gates)
    return builder.finish_normed(streams.read(rows, builder.body / "hyper_connection_mixer"))


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    return decoder_of(text, weights, GatedMlp(text.intermediate_size, text.hidden_act), {})


FAMILY = Family(build)
