"""One decoder for Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE, over any `Ops`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic

from backends.contract.errors import StartupError
from backends.models.config import DecoderConfig
from backends.models.ops import Loader, Matrix, Ops, Rows, Vector
from backends.weights.tensors import KERNEL_FORMATS, Checkpoint, StoredTensor


class _Weights(Generic[Matrix, Vector]):
    """Loads tensors by their transformers names, checking each against its expected shape."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader[Matrix, Vector]) -> None:
        self._checkpoint, self._loader = checkpoint, loader

    def _find(self, name: str, *shape: int) -> StoredTensor:
        if (tensor := self._checkpoint.get(name)) is None:
            raise StartupError(f"the weights lack the tensor {name}")
        if tensor.shape != shape:
            raise StartupError(f"{name} has the shape {tensor.shape}, but the config says {shape}")
        if tensor.format not in KERNEL_FORMATS:
            raise StartupError(f"{name} is stored as {tensor.format}, which is not supported")
        return tensor

    def vector(self, name: str, size: int) -> Vector:
        return self._loader.vector(self._find(f"{name}.weight", size))

    def matrix(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
        offset = self._find(f"{name}.bias", outputs) if bias else None
        return self._loader.matrix([self._find(f"{name}.weight", outputs, inputs)], offset)

    def stack(self, pattern: str, count: int, outputs: int, inputs: int) -> Matrix:
        names = (f"{pattern.format(index)}.weight" for index in range(count))
        return self._loader.matrix([self._find(name, outputs, inputs) for name in names])


class _Attention(Generic[Matrix, Vector]):
    def __init__(self, c: DecoderConfig, weights: _Weights[Matrix, Vector], name: str) -> None:
        self.qkv = [
            weights.matrix(f"{name}.{part}_proj", heads * c.head_dim, c.width, c.qkv_bias)
            for part, heads in (("q", c.heads), ("k", c.kv_heads), ("v", c.kv_heads))
        ]
        self.norms: tuple[Vector, Vector] | None = None
        if c.qk_norm:
            query, key = (weights.vector(f"{name}.{part}_norm", c.head_dim) for part in "qk")
            self.norms = query, key
        self.output = weights.matrix(f"{name}.o_proj", c.width, c.heads * c.head_dim, c.output_bias)

    def __call__(
        self, ops: Ops[Rows, Matrix, Vector], layer: int, rows: Rows, residual: Rows
    ) -> Rows:
        qkv = [ops.linear(rows, matrix) for matrix in self.qkv]
        return ops.linear(ops.attention(layer, qkv, self.norms), self.output, residual)


class _Mlp(Generic[Matrix, Vector]):
    def __init__(self, c: DecoderConfig, weights: _Weights[Matrix, Vector], name: str) -> None:
        self.gate = weights.matrix(f"{name}.gate_proj", c.mlp_width, c.width, c.mlp_bias)
        self.up = weights.matrix(f"{name}.up_proj", c.mlp_width, c.width, c.mlp_bias)
        self.down = weights.matrix(f"{name}.down_proj", c.width, c.mlp_width, c.mlp_bias)

    def __call__(self, ops: Ops[Rows, Matrix, Vector], rows: Rows, residual: Rows) -> Rows:
        gated = ops.gate(ops.linear(rows, self.gate), ops.linear(rows, self.up))
        return ops.linear(gated, self.down, residual)


class _MixtureOfExperts(Generic[Matrix, Vector]):
    def __init__(self, c: DecoderConfig, weights: _Weights[Matrix, Vector], name: str) -> None:
        assert c.experts is not None
        count, width = c.experts.count, c.experts.width
        self.router = weights.matrix(f"{name}.gate", count, c.width)
        self.gate = weights.stack(name + ".experts.{}.gate_proj", count, width, c.width)
        self.up = weights.stack(name + ".experts.{}.up_proj", count, width, c.width)
        self.down = weights.stack(name + ".experts.{}.down_proj", count, c.width, width)

    def __call__(self, ops: Ops[Rows, Matrix, Vector], rows: Rows, residual: Rows) -> Rows:
        rows = ops.dispatch(rows, ops.linear(rows, self.router))
        gated = ops.gate(ops.linear(rows, self.gate), ops.linear(rows, self.up))
        return ops.combine(ops.linear(gated, self.down), residual)


class _Layer(Generic[Matrix, Vector]):
    def __init__(self, c: DecoderConfig, weights: _Weights[Matrix, Vector], index: int) -> None:
        name = f"model.layers.{index}"
        self.attention_norm = weights.vector(f"{name}.input_layernorm", c.width)
        self.attention = _Attention(c, weights, f"{name}.self_attn")
        self.mlp_norm = weights.vector(f"{name}.post_attention_layernorm", c.width)
        self.mlp: _Mlp[Matrix, Vector] | _MixtureOfExperts[Matrix, Vector]
        if c.experts and index in c.experts.layers:
            self.mlp = _MixtureOfExperts(c, weights, f"{name}.mlp")
        else:
            self.mlp = _Mlp(c, weights, f"{name}.mlp")


class Decoder(Generic[Matrix, Vector]):
    def __init__(
        self, config: DecoderConfig, checkpoint: Checkpoint, loader: Loader[Matrix, Vector]
    ) -> None:
        weights, table = _Weights(checkpoint, loader), (config.vocabulary, config.width)
        self.layers = [_Layer(config, weights, index) for index in range(config.layers)]
        self._deepstack_layers = config.deepstack_layers
        self.norm = weights.vector("model.norm", config.width)
        self.embedding = weights.matrix("model.embed_tokens", *table)
        self.head = self.embedding if config.tied_embeddings else weights.matrix("lm_head", *table)

    def hidden_states(self, ops: Ops[Rows, Matrix, Vector]) -> Rows:
        rows = ops.apply_features(ops.embed(self.embedding), 0)
        for index, layer in enumerate(self.layers):
            rows = layer.attention(ops, index, ops.norm(rows, layer.attention_norm), rows)
            rows = layer.mlp(ops, ops.norm(rows, layer.mlp_norm), rows)
            if index < self._deepstack_layers:
                rows = ops.apply_features(rows, index + 1)
        return rows

    def logits(self, ops: Ops[Rows, Matrix, Vector], rows: Rows) -> Rows:
        return ops.linear(ops.norm(rows, self.norm), self.head)


class _Inventory:
    def __init__(self) -> None:
        self.tensors: list[StoredTensor] = []

    def matrix(self, stack: Sequence[StoredTensor], bias: StoredTensor | None = None) -> None:
        self.tensors += stack

    def vector(self, tensor: StoredTensor) -> None:
        self.tensors.append(tensor)


def tensors_needed(config: DecoderConfig, checkpoint: Checkpoint) -> list[StoredTensor]:
    """Check a checkpoint against its config without reading any weights."""
    inventory = _Inventory()
    Decoder(config, checkpoint, inventory)
    return inventory.tensors
