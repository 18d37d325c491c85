"""Random graphs of ops, and their meaning in torch. Needs no more than the GPU tests do."""

import random

import numpy as np

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.matrix import Channels, Matrix
from backends.models.rope import Rope
from backends.weights.tensors import from_floats

VOCABULARY, WIDTH, EXPERTS, HEAD_DIM = 50, 24, 3, 12
KINDS = ("features", "norm", "linear", "add", "gate", "attention", "experts", "sum")


class Chain:
    """Each method puts one kind of op on `rows`, and keeps the width."""

    def __init__(self, seed):
        self.draw, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self.made = [ops.Embed(Matrix((self._tensor(VOCABULARY, WIDTH),)))]

    def extend(self, rows, kinds):
        for kind in kinds:
            self.made.append(rows := getattr(self, kind)(rows))
        return rows

    def decoder(self, body, head=()):
        # A model has at least one layer with a cache.
        rows = self.extend(self.made[0], ["attention", *body])
        self.made.append(selected := ops.Select(rows))
        logits = ops.Linear(self.extend(selected, head), self._matrix(VOCABULARY))
        return Decoder(logits, 64)

    def _tensor(self, *shape, mean=0.0, spread=1.0):
        return from_floats(self._numbers.normal(mean, spread, shape))

    def _matrix(self, outputs=WIDTH, inputs=WIDTH, count=1, **axes):
        stack = tuple(self._tensor(outputs, inputs, spread=inputs**-0.5) for _ in range(count))
        biased = count == 1 and self.draw.random() < 0.5
        return Matrix(stack, self._tensor(outputs) if biased else None, **axes)

    def _operand(self, rows):
        """These rows again, an earlier result, or a product that a runner may merge or fuse."""
        earlier = self.draw.choice([each for each in self.made if each.shape == rows.shape])
        return self.draw.choice([rows, earlier, self.linear(rows), self.linear(rows)])

    def features(self, rows):
        return ops.ApplyFeatures(rows, self.draw.randrange(2))

    def norm(self, rows):
        weight = self._tensor(WIDTH, mean=1, spread=0.2)
        return ops.Norm(rows, weight, self.draw.choice([1e-6, 0.3]))

    def linear(self, rows):
        dispatched = rows.rows and isinstance(rows.rows[-1], ops.Dispatch)
        count = self.draw.choice([1, EXPERTS]) if dispatched else 1
        return ops.Linear(rows, self._matrix(count=count))

    def add(self, rows):
        return ops.Add(*self.draw.sample([rows, self._operand(rows)], 2))

    def gate(self, rows):
        return ops.Gate(*self.draw.sample([rows, self._operand(rows)], 2))

    def attention(self, rows):
        choice = self.draw.choice
        if choice([True, False]):
            widths = (WIDTH, *[choice([HEAD_DIM, WIDTH])] * 2)
            qkv = [ops.Linear(rows, self._matrix(width)) for width in widths]
        else:
            qkv = self.draw.sample([rows, self._operand(rows), self._operand(rows)], 3)
        frequencies = tuple(self._numbers.uniform(0, 1, HEAD_DIM // 2).tolist())
        weights = (self._tensor(HEAD_DIM, mean=1, spread=0.2) for _ in "qk")
        norms = choice([None, ops.HeadNorms(*weights, 0.1)])
        rope = choice([None, Rope(frequencies, 1.1)])
        return ops.Attention(*qkv, HEAD_DIM, choice([0.1, 0.3]), rope, choice([None, 3]), norms)

    def experts(self, rows, kinds=None):
        scores = ops.Linear(rows, self._matrix(EXPERTS))
        copies = ops.Dispatch(rows, scores, self.draw.randint(1, 2), self.draw.random() < 0.5)
        self.made.append(copies)
        if kinds is None:
            kinds = self.draw.choices(["norm", "linear", "linear", "add", "gate"], k=2)
        return ops.Combine(self.extend(copies, kinds), copies)

    def sum(self, rows):
        axis = Channels("hidden", 10)
        hidden = ops.Linear(rows, self._matrix(axis.width, outputs_by=axis))
        return ops.SumOverRanks(ops.Linear(hidden, self._matrix(WIDTH, 10, inputs_by=axis)))


def after_each_kind(first):
    """Every kind of op straight on the result of `first`, with those results added up."""
    chain = Chain(KINDS.index(first))
    total = rows = chain.extend(chain.made[0], ["attention"])
    for second in KINDS:
        total = total + chain.extend(rows, [first, second])
    return Decoder(ops.Linear(ops.Select(total), chain._matrix(VOCABULARY)), 64)


def random_decoder(seed):
    chain = Chain(seed)
    on_any_rows = ["norm", "linear", "add", "gate", "experts"]
    # The norm keeps products of products in range.
    body = [*chain.draw.choices(KINDS, k=4), "norm", *chain.draw.choices(KINDS, k=4)]
    return chain.decoder(body, chain.draw.choices(on_any_rows, k=2))


def inside_experts(seed):
    """Every op that can take dispatched rows, a second dispatch among them."""
    chain = Chain(seed)
    kinds = chain.draw.sample(["norm", "linear", "add", "gate", "experts", "sum"], 6)
    rows = chain.experts(chain.extend(chain.made[0], ["attention"]), kinds)
    return Decoder(ops.Linear(ops.Select(rows), chain._matrix(VOCABULARY)), 64)


def features_for(places):
    from backends.vision.features import Features, Media

    values = np.random.default_rng(0).normal(size=(len(places), 2, WIDTH)).astype(np.float32)
    return Media([Features(places, values, b"")])


def reference_logprobs(decoder, ids, media, cache_type):
    """In float64, but for the cache. Dispatched rows are [token, choice, ..., width]."""
    import torch

    def values(tensor):
        return torch.tensor(tensor.floats()).double()

    def normed(rows, weight, epsilon):
        return torch.nn.functional.rms_norm(rows, rows.shape[-1:], values(weight), epsilon)

    def linear(op, rows):
        stack = torch.stack([values(each) for each in op.matrix.stack])
        matrices = stack[routes[op.rows[-1]][1]] if len(stack) > 1 else stack[0]
        bias = values(op.matrix.bias) if op.matrix.bias else 0
        return (matrices @ rows[..., None])[..., 0] + bias

    def attention(op, *qkv):
        q, k, v = (each.unflatten(1, (-1, op.head_dim)).transpose(0, 1) for each in qkv)
        if norms := op.norms:
            q, k = normed(q, norms.query, norms.epsilon), normed(k, norms.key, norms.epsilon)
        at = torch.arange(len(ids))
        if op.rope:
            angles = at[:, None] * torch.tensor(op.rope.frequencies).double()
            turn = torch.polar(torch.full_like(angles, op.rope.amplitude), angles)
            turned = (torch.complex(*each.chunk(2, -1)) * turn for each in (q, k))
            q, k = (torch.cat([each.real, each.imag], -1) for each in turned)
        visible = (at <= at[:, None]) & (at > at[:, None] - (op.window or len(ids)))
        k, v = (each.to(cache_type).double() for each in (k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, visible, scale=op.scale, enable_gqa=True).transpose(0, 1).flatten(1)

    def dispatch(op, rows, scores):
        shares, experts = scores.softmax(-1).topk(op.per_row)
        routes[op] = shares / shares.sum(-1, True) if op.renormalise else shares, experts
        return rows[..., None, :].expand(*experts.shape, -1)

    def features(op, rows):
        [each], rows = media.features, rows.clone()
        kept = rows[each.positions] if op.level else 0
        rows[each.positions] = kept + torch.tensor(each.values[:, op.level]).double()
        return rows

    meanings = {
        ops.Embed: lambda op: values(op.table.stack[0])[ids],
        ops.ApplyFeatures: features,
        ops.Norm: lambda op, rows: normed(rows, op.weight, op.epsilon),
        ops.Linear: linear,
        ops.Add: lambda op, left, right: left + right,
        ops.Gate: lambda op, gate, up: torch.nn.functional.silu(gate) * up,
        ops.SumOverRanks: lambda op, rows: rows,
        ops.Attention: attention,
        ops.Dispatch: dispatch,
        ops.Combine: lambda op, rows, _: (rows * routes[op.dispatch][0][..., None]).sum(-2),
        ops.Select: lambda op, rows: rows,
    }
    routes, results = {}, {}
    for op in decoder.ops:
        results[op] = meanings[type(op)](op, *(results[each] for each in op.inputs.values()))
    return results[decoder.logits].log_softmax(-1).numpy()
