"""Random graphs of ops. Needs no more than the GPU tests do."""

import itertools
import random
from dataclasses import replace

import numpy as np

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.encoder import Encoder
from backends.models.matrix import Channels, Matrix
from backends.models.rope import Rope
from backends.weights.tensors import from_floats

VOCABULARY, WIDTH, EXPERTS, HEAD_DIM = 50, 24, 3, 12
KINDS = ("features", "norm", "linear", "add", "gate", "attention", "experts", "sum")
# These take any rows.
ROW_KINDS = (
    *("head_norm", "other_gate", "weigh", "scale", "cap", "layer_norm", "gelu", "other_experts"),
    *("columns", "parts", "sigmoid_experts", "clamp"),
)
OTHER_KINDS = (
    *ROW_KINDS,
    *("other_attention", "shared_attention", "latent_attention", "picking_attention"),
    *("convolve", "recurrence", "sigmoid"),
)
ALL_KINDS = KINDS + OTHER_KINDS
ENCODER_KINDS = (
    *("norm", "linear", "add", "gate", "experts", "sum", "sigmoid", "full_attention"),
    *ROW_KINDS,
)


class Chain:
    """Each method puts one kind of op on `rows`, and keeps the width."""

    def __init__(self, seed, first=None):
        self.draw, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._serials = itertools.count()
        self.made = [first or ops.Embed(Matrix("embedding", (self._tensor(VOCABULARY, WIDTH),)))]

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

    def _name(self):
        return f"matrix {next(self._serials)}"

    def _tensor(self, *shape, mean=0.0, spread=1.0):
        return from_floats(self._numbers.normal(mean, spread, shape))

    def _matrix(self, outputs=WIDTH, inputs=WIDTH, count=1, **axes):
        stack = tuple(self._tensor(outputs, inputs, spread=inputs**-0.5) for _ in range(count))
        biased = count == 1 and self.draw.random() < 0.5
        return Matrix(self._name(), stack, self._tensor(outputs) if biased else None, **axes)

    def _operand(self, rows):
        """These rows again, an earlier result, or a product that a runner may merge or fuse."""
        earlier = self.draw.choice([each for each in self.made if each.shape == rows.shape])
        return self.draw.choice([rows, earlier, self.linear(rows), self.linear(rows)])

    def features(self, rows):
        return ops.ApplyFeatures(rows, self.draw.randrange(2))

    def norm(self, rows):
        weight = self._tensor(WIDTH, mean=1, spread=0.2)
        return ops.RmsNorm(rows, weight, self.draw.choice([1e-6, 0.3]))

    def linear(self, rows):
        dispatched = rows.row_origin and isinstance(rows.row_origin[-1], ops.ExpertDispatch)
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

    def full_attention(self, rows):
        qkv = self.draw.sample([rows, self._operand(rows), self._operand(rows)], 3)
        angles = self.draw.choice([None, ops.Linear(rows, self._matrix(HEAD_DIM))])
        return ops.FullAttention(*qkv, HEAD_DIM, 0.1, angles)

    def experts(self, rows, kinds=None):
        scores = ops.Linear(rows, self._matrix(EXPERTS))
        copies = ops.ExpertDispatch(rows, scores, self.draw.randint(1, 2), self.draw.random() < 0.5)
        self.made.append(copies)
        if kinds is None:
            kinds = self.draw.choices(["norm", "linear", "linear", "add", "gate"], k=2)
        return ops.Combine(self.extend(copies, kinds), copies)

    def sum(self, rows):
        axis = Channels("hidden", 10)
        hidden = ops.Linear(rows, self._matrix(axis.width, outputs_by=axis))
        return ops.SumOverRanks(ops.Linear(hidden, self._matrix(WIDTH, 10, inputs_by=axis)))

    def head_norm(self, rows):
        return ops.HeadNorm(rows, self._tensor(self.draw.choice([6, 12]), mean=1, spread=0.2), 0.1)

    def other_gate(self, rows):
        name = self.draw.choice(["gelu", "erf_gelu", "relu", "sigmoid", "identity", "clamped"])
        activation = ops.Activation(name, 1.7, 0.8)
        return ops.Gate(*self.draw.sample([rows, self._operand(rows)], 2), activation)

    def weigh(self, rows):
        return ops.RowGate(rows, ops.Linear(rows, self._matrix(self.draw.choice([1, 4]))))

    def columns(self, rows):
        joined = ops.Concat(rows, self._operand(rows), self.draw.choice([1, 3]))
        return ops.Columns(joined, self._numbers.integers(2 * WIDTH, size=WIDTH, dtype=np.int32))

    def parts(self, rows):
        normed = ops.PartNorm(rows, self._tensor(WIDTH, mean=1, spread=0.2), 0.1, 3)
        # The root jumps at zero, where a rounding could change its sign.
        totals = ops.Scale(ops.PartTotals(ops.Sigmoid(rows), 2), self.draw.choice([-0.1, 0.1]))
        copies = ops.RowGate(ops.repeated(normed, 2), ops.SignedRoot(totals, 0.5))
        return ops.AddParts(copies, 2)

    def sigmoid(self, rows):
        return ops.Sigmoid(rows)

    def scale(self, rows):
        return ops.Scale(rows, -0.7)

    def cap(self, rows):
        return ops.SoftCap(rows, 1.5)

    def clamp(self, rows):
        return ops.Clamp(ops.Standardise(rows, self._tensor(WIDTH), self._tensor(WIDTH)), -0.6, 1.1)

    def layer_norm(self, rows):
        return ops.LayerNorm(
            rows, self._tensor(WIDTH, mean=1, spread=0.2), self._tensor(WIDTH), 0.1
        )

    def gelu(self, rows):
        return ops.Gelu(rows, self.draw.random() < 0.5)

    def other_experts(self, rows):
        scores, scales = ops.Linear(rows, self._matrix(EXPERTS)), self._tensor(EXPERTS)
        copies = ops.ExpertDispatch(rows, scores, 2, True, scales)
        matrix = Matrix(
            self._name(), self._matrix(count=EXPERTS).stack, self._tensor(EXPERTS, WIDTH)
        )
        return ops.Combine(ops.Linear(copies, matrix), copies)

    def sigmoid_experts(self, rows):
        routing = ops.SigmoidRouting(self._tensor(6), *self.draw.choice([(1, 1), (3, 2)]))
        scores = ops.Linear(rows, self._matrix(6))
        copies = ops.ExpertDispatch(rows, scores, 2, self.draw.random() < 0.5, sigmoid=routing)
        return ops.Combine(ops.Linear(copies, self._matrix(count=6)), copies)

    def latent_attention(self, rows):
        queries, keys = (ops.Linear(rows, self._matrix(heads * 44)) for heads in (2, 1))
        latents = ops.Attention(queries, keys, None, 44, 0.1, Rope((0.9, 0.2)), latent_dim=32)
        values = ops.HeadLinear(latents, self._matrix(32, 32, count=2))
        return ops.Linear(values, self._matrix(inputs=64))

    def picking_attention(self, rows):
        keys = ops.Linear(rows, self._matrix(6))
        picks = ops.PickRuns(rows, keys, Rope((0.9, 0.2)), run=2, count=3)
        return ops.Attention(rows, self._operand(rows), rows, HEAD_DIM, 0.1, None, picks=picks)

    def other_attention(self, rows):
        plain = self.attention(rows)
        return plain.with_inputs(
            {},
            rope=Rope((0.9, 0.2), gap=self.draw.choice([0, 4])),
            sinks=ops.Sinks(self._tensor(plain.heads)),
            growth=ops.QueryGrowth(0.5, 4),
            cap=self.draw.choice([None, 1.5]),
            bias=self.draw.choice([None, ops.DistanceBias(self._tensor(plain.heads * 5), 2)]),
        )

    def shared_attention(self, rows):
        earlier = self.draw.choice([self.attention, self.other_attention])(rows)
        norm = earlier.norms and self._tensor(HEAD_DIM, mean=1, spread=0.2)
        return ops.SharedAttention(self._operand(rows), earlier, norm)

    def convolve(self, rows):
        taps = tuple(self._tensor(WIDTH, spread=0.5) for _ in range(self.draw.choice([1, 3])))
        bias = self.draw.choice([None, self._tensor(WIDTH)])
        return ops.Convolve(rows, taps, bias, self.draw.random() < 0.5)

    def recurrence(self, rows):
        # Keys of unit length keep the state bounded.
        unit = from_floats(np.full(6, 6**-0.5))
        queries, keys = (ops.HeadNorm(ops.Linear(rows, self._matrix(12)), unit, 0.1) for _ in "qk")
        decays, strengths = (ops.Linear(rows, self._matrix(4)) for _ in range(2))
        rates = self._tensor(4, mean=-0.3, spread=0.1)
        common = queries, keys, rows, decays, 6, rates, self._tensor(4)
        if self.draw.random() < 0.5:
            return ops.SelectiveScan(*common, self._tensor(4))
        return ops.DeltaRule(*common, strengths, tiled=self.draw.random() < 0.5)


def after_each_kind(first, kinds=KINDS):
    """Every kind of op straight on the result of `first`, with those results added up."""
    chain = Chain(kinds.index(first))
    total = rows = chain.extend(chain.made[0], ["attention"])
    for second in kinds:
        total = total + chain.extend(rows, [first, second])
    return Decoder(ops.Linear(ops.Select(total), chain._matrix(VOCABULARY)), 64)


def random_decoder(seed):
    chain = Chain(seed)
    on_any_rows = ["norm", "linear", "add", "gate", "experts"]
    # The norm keeps products of products in range.
    body = [*chain.draw.choices(KINDS, k=4), "norm", *chain.draw.choices(KINDS, k=4)]
    return chain.decoder(body, chain.draw.choices(on_any_rows, k=2))


def inside_experts(seed, more=()):
    """Every op that can take dispatched rows, a second dispatch among them."""
    chain = Chain(seed)
    kinds = chain.draw.sample(["norm", "linear", "add", "gate", "experts", "sum"], 6)
    for kind in more:
        kinds.insert(chain.draw.randrange(len(kinds)), kind)
    rows = chain.experts(chain.extend(chain.made[0], ["attention"]), kinds)
    return Decoder(ops.Linear(ops.Select(rows), chain._matrix(VOCABULARY)), 64)


def among_equal_scores(seed):
    """Routers and an indexer whose scores are all zeros, of either sign."""
    chain = Chain(seed)
    [rows] = chain.made
    zeros = ops.Scale(rows, 0.0)
    picks = ops.PickRuns(zeros, ops.Linear(rows, chain._matrix(6)), Rope((0.9,)), run=1, count=2)
    rows = ops.Attention(rows, rows, rows, HEAD_DIM, 0.1, None, picks=picks)
    for routing in (None, ops.SigmoidRouting(from_floats(np.ones(WIDTH)), 6, 2)):
        copies = ops.ExpertDispatch(rows, zeros, 5, True, sigmoid=routing)
        rows = ops.Combine(ops.Linear(copies, chain._matrix(count=WIDTH)), copies)
    return Decoder(ops.Linear(ops.Select(rows), chain._matrix(VOCABULARY)), 64)


def encoder_after_each_kind(first):
    """As `after_each_kind`, with further outputs whose rows are merged once and twice."""
    chain = Chain(ENCODER_KINDS.index(first), ops.Input("rows", WIDTH))
    [rows] = chain.made
    total = ops.FullAttention(rows, rows, rows, HEAD_DIM, 0.3, ops.Input("angles", HEAD_DIM))
    for second in ENCODER_KINDS:
        total = total + chain.extend(rows, [first, second])
    merged = ops.MergeRows(chain.extend(rows, [first]), 2)
    projected = ops.Linear(merged, chain._matrix(inputs=merged.width))
    return Encoder({"total": total, "merged": merged, "twice": ops.MergeRows(projected, 3)})


def random_inputs(encoder, rows):
    numbers = np.random.default_rng(0)
    shapes = {name: (rows, kind.width) for name, kind in encoder.inputs.items()}
    inputs = {name: numbers.uniform(-1, 1, shape) for name, shape in shapes.items()}
    for op in encoder.ops_of_type(ops.LookUp):
        inputs[op.numbers.name] = numbers.integers(op.table.outputs, size=(rows, 1))
    if "windows" in inputs:
        # Their edges are those of no tile of queries or keys.
        firsts = np.arange(rows) // 27 * 27
        inputs["windows"] = np.stack([firsts, np.minimum(firsts + 27, rows) - 1], 1)
    return {name: values.astype("f") for name, values in inputs.items()}


def features_for(places):
    from backends.vision.features import Features, Media

    values = np.random.default_rng(0).normal(size=(len(places), 2, WIDTH)).astype(np.float32)
    return Media([Features(places, values, b"")])


def with_whole_runs(window):
    """A decoder whose two layers see whole runs, and media with one across position 256."""
    chain = Chain(0)
    [embedded] = chain.made
    # The sum shows which token is looked up for a row that has features.
    rows = ops.ApplyFeatures(embedded, 0) + embedded
    first = ops.Attention(rows, rows, rows, HEAD_DIM, 0.1, None, window, sees_whole_runs=True)
    logits = ops.Linear(ops.Select(ops.SharedAttention(first, first)), chain._matrix(VOCABULARY))
    runs = [range(3, 9), range(220, 270)]
    media = features_for([position for run in runs for position in run])
    return Decoder(logits, 288), replace(media, whole_runs=runs, stand_in=1)
