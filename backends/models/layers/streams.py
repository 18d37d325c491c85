"""Several residual streams, which lie side by side in each row (hyper-connections)."""

from __future__ import annotations

from dataclasses import dataclass

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.layers.recurrent import taps_of
from backends.models.ngrams import NgramHashing, NgramTable
from backends.models.ops import Linear, Op
from backends.models.portable import inverse_root
from backends.models.weights import Weights
from backends.weights.quantising import Precision
from backends.weights.tensors import StoredTensor

_LEAST_MATCH = 1e-6


@dataclass(frozen=True)
class Streams:
    """A layer reads a gated mean of the streams, and adds to each with a gate of its own."""

    count: int
    # The width between the two matrices that make the gates of the mean.
    rank: int
    epsilon: float

    def norm(self, streams: Op, weights: Weights, name: str) -> Op:
        return ops.PartNorm(streams, weights.norm(name, streams.width), self.epsilon, self.count)

    def read(self, streams: Op, weights: Weights) -> Op:
        """Return the streams' gated mean, at the model's end."""
        return self._mean(self.norm(streams, weights, "hc_norm"), weights)

    def split(self, streams: Op, weights: Weights) -> tuple[Op, Op]:
        """Return what a layer reads, and the gates with which `add` takes its result."""
        normed = self.norm(streams, weights, "hc_norm")
        shape = self.count, streams.width
        gates = weights.matrix("block_inject_weight", *shape, least=Precision.AS_STORED)
        return self._mean(normed, weights), ops.Scale(Linear(normed, gates), 1 / self.count)

    def add(self, streams: Op, result: Op, gates: Op) -> Op:
        copies = ops.repeated(ops.Scale(result, 2.0), self.count)
        return streams + ops.RowGate(copies, gates)

    def _mean(self, normed: Op, weights: Weights) -> Op:
        width = normed.width
        down = weights.matrix("input_mix_weight_down", self.rank, width, least=Precision.HIGH)
        up = weights.matrix("input_mix_weight_up", width, self.rank, least=Precision.HIGH)
        narrow = ops.Scale(Linear(normed, down), 1 / self.count)
        silu = ops.Gate(narrow, narrow, ops.SIGMOID)
        gated = ops.Gate(Linear(silu, up), normed, ops.SIGMOID)
        return ops.Scale(ops.AddParts(gated, self.count), 1 / self.count)


@dataclass(frozen=True)
class NgramMemory:
    """Adds the embedding of the last tokens to each stream, as far as its key matches that."""

    streams: Streams
    hashing: NgramHashing
    taps: int

    def __call__(self, streams: Op, weights: Weights) -> Op:
        count = self.streams.count
        width = streams.width // count
        embedded = ops.NgramEmbed(self._table(weights / "ple_embedding.ngram_embedding"))
        raw_keys = Linear(embedded, weights.matrix("key_proj", streams.width, embedded.width))
        value = Linear(embedded, weights.matrix("value_proj", width, embedded.width))

        keys = self.streams.norm(raw_keys, weights, "norm_key")
        queries = self.streams.norm(streams, weights, "norm_query")
        matches = ops.PartTotals(ops.Gate(keys, queries, ops.PRODUCT), count)
        gates = ops.SignedRoot(ops.Scale(matches, inverse_root(width)), _LEAST_MATCH)
        gated = ops.RowGate(ops.repeated(value, count), gates)

        filters = weights.tensor("conv1d.weight", streams.width, self.taps)
        taps = taps_of(filters, dilation=len(self.hashing.multipliers))
        normed = self.streams.norm(gated, weights, "norm_conv")
        return streams + (gated + ops.Convolve(normed, taps, then_silu=True))

    def _table(self, weights: Weights) -> NgramTable:
        shards = _shards(weights)
        hashing = self.hashing
        needed = max(map(sum, zip(hashing.offsets, hashing.sizes, strict=True)))
        row_shapes = {shard.shape[1:] for shard in shards}
        is_a_table = len(row_shapes) == 1 and len(shards[0].shape) == 2
        if not is_a_table or sum(shard.shape[0] for shard in shards) < needed:
            raise StartupError(f"{weights.name} must be a table of at least {needed} rows")
        scale = weights.checkpoint.as_stored(f"{weights.prefix}weight_scale")
        return NgramTable(hashing, tuple(shards), scale.floats().item() if scale else 1.0)


def _shards(weights: Weights) -> list[StoredTensor]:
    find = weights.checkpoint.as_stored
    if whole := find(f"{weights.prefix}weight"):
        return [whole]
    shards: list[StoredTensor] = []
    while shard := find(f"{weights.prefix}shard_{len(shards)}.weight"):
        shards.append(shard)
    return shards
