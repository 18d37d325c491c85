"""Qwen3: each head's query and key are normed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout, GgufSaving, RerankPrompt
from backends.models.gguf_settings import bias_settings
from backends.models.layers import (
    GatedMlp,
    PreNormBlock,
    SelfAttention,
    language_model,
    layer_windows,
)
from backends.models.weights import Weights


def normed_attention(config: Any, weights: Weights, **settings: Any) -> SelfAttention:
    """Return attention whose queries and keys are normed, as later families have it too."""
    bias = config.attention_bias
    epsilon = config.rms_norm_eps
    return SelfAttention.of(
        config, weights, qkv_bias=bias, output_bias=bias, norm_epsilon=epsilon, **settings
    )


def build(config: Any, weights: Weights) -> Decoder:
    attention = normed_attention(config, weights)
    mlp = GatedMlp(config.intermediate_size, config.hidden_act)
    blocks = (
        PreNormBlock(replace(attention, window=window), mlp, config.rms_norm_eps)
        for window in layer_windows(config)
    )
    return language_model(config, weights, blocks)


# What the rerankers were trained on.
_RERANKING = RerankPrompt(
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    "Given a web search query, retrieve relevant passages that answer the query",
)
_GGUF = GgufLayout("qwen3", bias_settings, saving=GgufSaving())
FAMILY = Family(build, _GGUF, rerank_prompt=_RERANKING)
