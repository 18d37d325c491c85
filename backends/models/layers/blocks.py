"""How layers are put together into a language model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.layers.scoring import score
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Norm, Op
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
    "",
)
_ROWS_AT_ONCE = 256
_HEADS = ("lm_head", "language_model.lm_head")


@dataclass(frozen=True)
class PreNormBlock:
    """A mixer of tokens and then an MLP. Each reads normed rows, and adds to the rows."""

    mixer: Layer
    mlp: Layer
    epsilon: float
    mixer_name: str = "self_attn"
    residual_scale: float = 1.0

    def __call__(self, rows: Op, weights: Weights) -> Op:
        for layer, name, norm in (
            (self.mixer, self.mixer_name, "input_layernorm"),
            (self.mlp, "mlp", "post_attention_layernorm"),
        ):
            normed = Norm(rows, weights.norm(norm, rows.width), self.epsilon)
            rows = rows + ops.scaled(layer(normed, weights / name), self.residual_scale)
        return rows


class Ends:
    """What comes before the blocks, and what comes after them."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self._config, self._weights = config, weights
        found = (name for name in _BODIES if (weights / name).has("embed_tokens.weight"))
        self.body = weights / next(found, _BODIES[0])
        self._shape = config.vocab_size, config.hidden_size
        # The vocabulary's matrices lose the most from four bits.
        self._table = self.body.matrix("embed_tokens", *self._shape, least=Precision.EIGHT_BITS)

    def embed(self, scale: float = 1.0) -> Op:
        return ops.ApplyFeatures(ops.scaled(ops.Embed(self._table), scale), 0)

    def through(self, rows: Op, blocks: Iterable[Layer]) -> Op:
        for index, block in enumerate(blocks):
            rows = block(rows, self.body / f"layers.{index}")
        return rows

    def decoder(
        self, rows: Op, epsilon: float, *, scale: float = 1.0, cap: float | None = None
    ) -> Decoder:
        weight = self.body.norm("norm", rows.width)
        if retrieval := self._weights.retrieval:
            if retrieval.answers and (cap or scale != 1):
                raise StartupError("a model with scaled or capped logits cannot rerank")
            pooled = ops.Select(Norm(rows, weight, epsilon), retrieval.pooling)
            result = pooled if retrieval.task == "embed" else self._score(pooled, retrieval)
            return Decoder(result, context_length(self._config))
        normed = Norm(ops.Select(rows), weight, epsilon)
        logits = ops.scaled(Linear(normed, self._head()), scale)
        return Decoder(ops.SoftCap(logits, cap) if cap else logits, context_length(self._config))

    def _score(self, pooled: Op, retrieval: Retrieval) -> Op:
        if retrieval.answers:
            return score(pooled, self._head(), retrieval.answers, retrieval)
        # A GGUF file has the rows of "yes" and "no".
        labels = self._config.num_labels
        head = self._weights.matrix("score", labels, pooled.width, least=Precision.AS_STORED)
        return score(pooled, head, (0, 1)[:labels], retrieval)

    def _head(self) -> Matrix:
        weights = self._weights
        stored = next((name for name in _HEADS if weights.has(f"{name}.weight")), None)
        name = stored or _HEADS[0]
        biased = weights.has(f"{name}.bias")
        if not self._config.tie_word_embeddings or (stored and not self._is_a_copy(stored)):
            return weights.matrix(name, *self._shape, bias=biased, least=Precision.EIGHT_BITS)
        bias = weights.tensor(f"{name}.bias", self._shape[0]) if biased else None
        return replace(self._table, name=name, bias=bias) if bias else self._table

    def _is_a_copy(self, name: str) -> bool:
        """Fine-tuning often unties a head and leaves the config alone."""
        head = self._weights.tensor(f"{name}.weight", *self._shape)
        table = self.body.tensor("embed_tokens.weight", *self._shape)
        if head.format != table.format:
            return False
        of_head, of_table = head.row_reader(), table.row_reader()
        starts = range(0, head.shape[0], _ROWS_AT_ONCE)
        parts = (slice(start, start + _ROWS_AT_ONCE) for start in starts)
        return all(np.array_equal(of_head(part), of_table(part)) for part in parts)


def language_model(config: Any, weights: Weights, blocks: Iterable[Layer]) -> Decoder:
    """The embedding, the blocks in order, a norm and the head."""
    ends = Ends(config, weights)
    return ends.decoder(ends.through(ends.embed(), blocks), config.rms_norm_eps)
