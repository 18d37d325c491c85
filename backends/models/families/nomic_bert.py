"""Nomic's BERT: a rope in place of learned positions, a gated MLP, and no biases but the norms'."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from backends.contract.errors import StartupError
from backends.models.decoder import Decoder
from backends.models.families import bert
from backends.models.family import Family, GgufLayout
from backends.models.gguf_settings import rope_settings
from backends.models.layers import GatedMlp, SelfAttention, layer_norm
from backends.models.rope import context_length
from backends.models.weights import Weights, parts_of

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

_TRAINED_LENGTH = 2048
# The checkpoints' own names, which transformers changes as it loads them.
_PUBLISHED_NAMES = {
    "embeddings.LayerNorm": "emb_ln",
    "layers": "encoder.layers",
    "self_attn": "attn",
    "o_proj": "out_proj",
    "up_proj": "fc11",
    "gate_proj": "fc12",
    "down_proj": "fc2",
    "post_attention_layernorm": "norm1",
    "post_mlp_layernorm": "norm2",
}
# Their configs have keys that transformers does not read. These values are what it assumes.
_ASSUMED = {
    "prenorm": False,
    "causal": False,
    "parallel_block": False,
    "use_rms_norm": False,
    "rotary_emb_scale_base": None,
    "moe_every_n_layers": 0,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "activation_function": "swiglu",
}


def _check_published_keys(config: Any) -> None:
    assumed = _ASSUMED | {
        "rotary_emb_base": config.rope_parameters["rope_theta"],
        "n_head": config.num_attention_heads,
        "n_layer": config.num_hidden_layers,
        "layer_norm_epsilon": config.layer_norm_eps,
    }
    for key, value in assumed.items():
        if getattr(config, key, None) not in (None, value):
            raise StartupError(f"a nomic_bert whose {key} is not {value} is not supported")


def _within_trained_length(config: Any) -> Any:
    """Past that length, a scaled rope depends on the length of each text. We stop there."""
    rope = config.rope_parameters
    if rope["rope_type"] != "dynamic" and not getattr(config, "rotary_scaling_factor", None):
        return config
    plain = copy.copy(config)
    plain.rope_parameters = rope | {"rope_type": "default"}
    trained = getattr(config, "max_trained_positions", _TRAINED_LENGTH)
    plain.max_position_embeddings = min(config.max_position_embeddings, trained)
    return plain


def build(config: Any, weights: Weights) -> Decoder:
    _check_published_keys(config)
    config = _within_trained_length(config)
    attention = SelfAttention.of(config, weights, causal=False)
    mlp = GatedMlp(config.intermediate_size, config.hidden_act)
    epsilon = config.layer_norm_eps
    body = bert.find_body(weights, "nomic_bert", "bert")
    if body.has("emb_ln.weight"):
        width = attention.heads * attention.head_dim
        fused = parts_of("Wqkv", q_proj=width, k_proj=width, v_proj=width)
        body = body.renamed(**_PUBLISHED_NAMES).split(**fused)

    embeddings = body / "embeddings"
    rows = bert.embed_words(config, embeddings) + bert.embed_segments(config, embeddings)
    rows = layer_norm(rows, body / "embeddings.LayerNorm", epsilon)
    for index in range(config.num_hidden_layers):
        block = body / "layers" / str(index)
        rows += attention(rows, block / "self_attn")
        rows = layer_norm(rows, block / "post_attention_layernorm", epsilon)
        rows += mlp(rows, block / "mlp")
        rows = layer_norm(rows, block / "post_mlp_layernorm", epsilon)
    return Decoder(bert.finish(config, rows, weights, body), context_length(config))


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    return bert.gguf_settings(keys) | {"rope_parameters": rope_settings(keys), "pad_token_id": 0}


FAMILY = Family(build, GgufLayout("nomic-bert", _gguf_settings), is_bidirectional=True)
