"""How layers are put together into a language model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.layers.pooling import pool
from backends.models.layers.scoring import classify, score
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Op, RmsNorm
from backends.models.retrieval import Retrieval
from backends.models.rope import context_length
from backends.models.weights import Weights
from backends.weights.quantising import Precision

Layer = Callable[[Op, Weights], Op]

# Where checkpoints keep a language model's layers and its head, alone or beside a vision tower.
_BODIES = (
    "model",
    "model.language_model",
    "model.text_model",
    "language_model.model",
    "language_model",
    "backbone",
    "",
)
_LM_HEADS = ("lm_head", "language_model.lm_head")
_ROWS_AT_ONCE = 256
ATTENTION_NORMS = ("input_layernorm", "post_attention_layernorm")
MLP_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm")


@dataclass(frozen=True)
class PreNormBlock:
    """A mixer of tokens and then an MLP. Each reads normed rows, and adds to the rows."""

    mixer: Layer
    mlp: Layer
    epsilon: float
    mixer_name: str = "self_attn"
    residual_scale: float = 1.0

    def __call__(self, rows: Op, weights: Weights) -> Op:
        rows = self._add(self.mixer, self.mixer_name, "input_layernorm", rows, weights)
        return self._add(self.mlp, "mlp", "post_attention_layernorm", rows, weights)

    def _add(self, layer: Layer, name: str, norm_name: str, rows: Op, weights: Weights) -> Op:
        normed = RmsNorm(rows, weights.norm(norm_name, rows.width), self.epsilon)
        return rows + ops.scaled(layer(normed, weights / name), self.residual_scale)


@dataclass(frozen=True)
class SandwichBlock:
    """A mixer of tokens and then an MLP, each between two norms, under Gemma's names."""

    mixer: Layer
    mlp: Layer
    epsilon: float
    mixer_name: str = "self_attn"

    def __call__(self, rows: Op, weights: Weights) -> Op:
        def mix(normed: Op) -> Op:
            return self.mixer(normed, weights / self.mixer_name)

        def transform(normed: Op) -> Op:
            return self.mlp(normed, weights / "mlp")

        rows += between_norms(mix, rows, weights, self.epsilon, ATTENTION_NORMS)
        return rows + between_norms(transform, rows, weights, self.epsilon, MLP_NORMS)


def between_norms(
    layer: Callable[[Op], Op], rows: Op, weights: Weights, epsilon: float, names: tuple[str, str]
) -> Op:
    """Return norm(layer(norm(rows))), with the weights of these two names."""
    before, after = (weights.norm(name, rows.width) for name in names)
    return RmsNorm(layer(RmsNorm(rows, before, epsilon)), after, epsilon)


class DecoderBuilder:
    """Builds what surrounds a decoder's blocks: the embedding, the final norm and the LM head."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self._config = config
        self._weights = weights
        # The scope of the embedding, the layers and the final norm.
        self.body = _find_body(weights)
        self._vocabulary_shape = (config.vocab_size, config.hidden_size)
        # The vocabulary's matrices lose the most from four bits.
        self.embedding = self.body.matrix(
            "embed_tokens", *self._vocabulary_shape, least=Precision.HIGH
        )

    def embed(self, scale: float = 1.0) -> Op:
        """Return each token's embedding, or the media features that stand in for it."""
        return ops.ApplyFeatures(ops.scaled(ops.Embed(self.embedding), scale), 0)

    def apply_blocks(self, rows: Op, blocks: Iterable[Layer]) -> Op:
        for index, block in enumerate(blocks):
            rows = block(rows, self.body / f"layers.{index}")
        return rows

    def finish(
        self, rows: Op, epsilon: float, *, scale: float = 1.0, cap: float | None = None
    ) -> Decoder:
        """Add the final norm, and the LM head or the pooling. `scale` and `cap` are for logits."""
        normed = RmsNorm(rows, self.body.norm("norm", rows.width), epsilon)
        return self.finish_normed(normed, scale=scale, cap=cap)

    def finish_normed(self, normed: Op, *, scale: float = 1.0, cap: float | None = None) -> Decoder:
        length = context_length(self._config)
        retrieval = self._weights.retrieval
        if retrieval is None:
            logits = ops.scaled(Linear(ops.Select(normed), self.lm_head()), scale)
            return Decoder(ops.SoftCap(logits, cap) if cap else logits, length)
        if retrieval.answers and (cap or scale != 1):
            raise StartupError("a model with scaled or capped logits cannot rerank")
        pooled = pool(normed, self._weights)
        if retrieval.task == "embed":
            return Decoder(pooled, length)
        return Decoder(self._score(pooled, retrieval), length)

    def _score(self, pooled: Op, retrieval: Retrieval) -> Op:
        if retrieval.answers:
            return score(pooled, self.lm_head(), retrieval.answers, retrieval)
        if retrieval.task != "rerank":
            has_bias = self._weights.has("score.bias")
            return classify(self._config, pooled, self._weights, "score", bias=has_bias)
        # A classifier has one row. A GGUF file has two, those of "yes" and "no".
        labels = self._config.num_labels
        head = self._weights.matrix("score", labels, pooled.width, least=Precision.AS_STORED)
        return score(pooled, head, (0, 1)[:labels], retrieval)

    def lm_head(self) -> Matrix:
        weights = self._weights
        stored_name = next((name for name in _LM_HEADS if weights.has(f"{name}.weight")), None)
        name = stored_name or _LM_HEADS[0]
        has_bias = weights.has(f"{name}.bias")
        is_tied = self._config.tie_word_embeddings
        # Fine-tuning often unties a head and leaves the config alone.
        if is_tied and stored_name:
            is_tied = self._equals_embedding(stored_name)
        if not is_tied:
            shape = self._vocabulary_shape
            return weights.matrix(name, *shape, bias=has_bias, least=Precision.HIGH)
        if not has_bias:
            return self.embedding
        bias = weights.tensor(f"{name}.bias", self._config.vocab_size)
        return replace(self.embedding, name=name, bias=bias)

    def _equals_embedding(self, name: str) -> bool:
        head = self._weights.tensor(f"{name}.weight", *self._vocabulary_shape)
        embedding = (self.body / "embed_tokens").tensor("weight", *self._vocabulary_shape)
        if head.format != embedding.format:
            return False
        read_head = head.row_reader()
        read_embedding = embedding.row_reader()
        for start in range(0, head.shape[0], _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            if not np.array_equal(read_head(rows), read_embedding(rows)):
                return False
        return True


def _find_body(weights: Weights) -> Weights:
    for name in _BODIES:
        if (weights / name / "embed_tokens").has("weight"):
            return weights / name
    return weights / _BODIES[0]


def language_model(config: Any, weights: Weights, blocks: Iterable[Layer]) -> Decoder:
    """Return the usual decoder: the embedding, the blocks in order, a norm and the LM head."""
    builder = DecoderBuilder(config, weights)
    rows = builder.apply_blocks(builder.embed(), blocks)
    return builder.finish(rows, config.rms_norm_eps)
