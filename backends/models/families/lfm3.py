"""LFM3: LFM2's convolutions, windows, a gate for each head, and a norm after each layer too."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.families import lfm2
from backends.models.families.qwen3 import normed_attention
from backends.models.family import Family, GgufLayout
from backends.models.gguf_settings import rope_settings, window_settings
from backends.models.layers import (
    FULL,
    SLIDING,
    DecoderBuilder,
    GatedMlp,
    Layer,
    PreNormBlock,
    SandwichBlock,
    SelfAttention,
    layer_windows,
)
from backends.models.ops import Op
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

_SANDWICH_NAMES = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "post_operator_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffn_norm",
}
# Here the attention's tensors have their usual names.
_USUAL_NAMES = {name: name for name in ("q_norm", "k_norm", "o_proj")}


def _gated(attention: SelfAttention, rows: Op, weights: Weights) -> Op:
    # As published it is `gate_proj`, which the MLP's names would turn into `w1`.
    name = "gate_proj" if weights.has("gate_proj.weight") else "g_proj"
    gate = attention.head_values(rows, weights.renamed(gate_proj="gate_proj"), name)
    gated = ops.RowGate(attention.attend_to_rows(rows, weights), gate)
    return attention.output(gated, rows.width, weights)


def build(config: Any, weights: Weights) -> Decoder:
    epsilon = config.norm_eps
    mlp = GatedMlp(config.intermediate_size, "silu")
    block_class = SandwichBlock if config.use_sandwich_norm else PreNormBlock

    def block(kind: str, window: int | None) -> Layer:
        if kind == "conv":
            return block_class(partial(lfm2.convolution, config), mlp, epsilon, "conv")
        attention = normed_attention(config, weights, layer_type=kind, window=window)
        mixer = partial(_gated, attention) if config.use_attention_gate else attention
        return block_class(mixer, mlp, epsilon)

    layers = zip(config.layer_types, layer_windows(config), strict=True)
    blocks = [block(kind, window) for kind, window in layers]
    names = lfm2.NAMES | _USUAL_NAMES | (_SANDWICH_NAMES if config.use_sandwich_norm else {})
    builder = DecoderBuilder(config, weights.renamed(**names))
    return builder.finish(builder.apply_blocks(builder.embed(), blocks), epsilon)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings = lfm2.gguf_settings(keys)
    kinds = zip(
        settings["layer_types"], window_settings(keys, period=1)["layer_types"], strict=True
    )
    sliding_rope = {
        "rope_type": "default",
        "rope_theta": keys.required("rope.freq_base_swa", float),
    }
    return settings | {
        "layer_types": ["conv" if kind == "conv" else windowed for kind, windowed in kinds],
        "rope_parameters": {SLIDING: sliding_rope, FULL: rope_settings(keys)},
        "use_sandwich_norm": keys.has_tensor(".post_ffw_norm.weight"),
        "use_attention_gate": keys.has_tensor(".attn_gate.weight"),
    }


_GGUF_NAMES = {
    "model.embedding_norm": "output_norm",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.g_proj": "attn_gate",
}
FAMILY = Family(build, GgufLayout("lfm3", _gguf_settings, renamed=_GGUF_NAMES, names_like="lfm2"))
