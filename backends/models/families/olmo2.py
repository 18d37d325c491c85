"""OLMo 2: a norm after each layer and none before, and one norm over all heads."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.contract.errors import StartupError
from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout, GgufSaving
from backends.models.layers import GatedMlp, SelfAttention, language_model
from backends.models.ops import Op, RmsNorm
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def _attend(attention: SelfAttention, epsilon: float, rows: Op, weights: Weights) -> Op:
    queries = attention.project(rows, weights, "q_proj", attention.heads)
    keys = attention.project(rows, weights, "k_proj")
    values = attention.project(rows, weights, "v_proj")
    queries = RmsNorm(queries, weights.norm("q_norm", queries.width), epsilon)
    keys = RmsNorm(keys, weights.norm("k_norm", keys.width), epsilon)
    return attention.output(attention.attend(queries, keys, values, weights), rows.width, weights)


def build(config: Any, weights: Weights) -> Decoder:
    epsilon = config.rms_norm_eps
    bias = config.attention_bias
    # The norms need all heads, so ranks cannot split them.
    attention = SelfAttention.of(config, weights, qkv_bias=bias, output_bias=bias, is_split=False)
    mlp = GatedMlp(config.intermediate_size, config.hidden_act)

    def block(rows: Op, weights: Weights) -> Op:
        attended = _attend(attention, epsilon, rows, weights / "self_attn")
        rows += RmsNorm(attended, weights.norm("post_attention_layernorm", rows.width), epsilon)
        transformed = mlp(rows, weights / "mlp")
        norm = weights.norm("post_feedforward_layernorm", rows.width)
        return rows + RmsNorm(transformed, norm, epsilon)

    return language_model(config, weights, [block] * config.num_hidden_layers)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    if keys.optional("attention.sliding_window", int):
        raise StartupError(f"{keys.file.path} is an OLMo 3, which is not supported")
    return {}


FAMILY = Family(build, GgufLayout("olmo2", _gguf_settings, saving=GgufSaving()))
