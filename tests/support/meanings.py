"""What each op means, in torch."""

from backends.models import ops


def reference_logprobs(decoder, ids, media, cache_type):
    results = _evaluate(decoder, cache_type, ids=ids, media=media)
    return results[decoder.result].log_softmax(-1).numpy()


def reference_outputs(encoder, inputs, key_type):
    results = _evaluate(encoder, key_type, inputs=inputs)
    return {name: results[op].numpy() for name, op in encoder.outputs.items()}


def _evaluate(graph, cache_type, *, ids=(), media=None, inputs=None):
    """In float64, but for the cache, whose type is torch's or "int16" for the CPU's.

    Dispatched rows are [token, choice, ..., width].
    """
    import torch
    from torch.nn import functional

    from tests.support import cpu_attention

    at = torch.arange(len(ids))

    def values(tensor):
        return torch.tensor(tensor.floats()).double()

    def normed(rows, weight, epsilon):
        return functional.rms_norm(rows, rows.shape[-1:], values(weight), epsilon)

    def linear(op, rows):
        stack = torch.stack([values(each) for each in op.matrix.stack])
        matrices = stack[routes[op.row_origin[-1]][1]] if len(stack) > 1 else stack[0]
        bias = values(op.matrix.bias) if op.matrix.bias else 0
        bias = bias[routes[op.row_origin[-1]][1]] if op.matrix.bias and len(stack) > 1 else bias
        return (matrices @ rows[..., None])[..., 0] + bias

    def rotated(rope, heads):
        angles = at[:, None] * torch.tensor(rope.inverse_frequencies).double()
        first = torch.arange(len(rope.inverse_frequencies))
        second, heads = first + len(first) + rope.gap, heads.clone()
        turned = torch.complex(heads[..., first], heads[..., second])
        turned *= torch.polar(torch.full_like(angles, rope.amplitude), angles)
        heads[..., first], heads[..., second] = turned.real, turned.imag
        return heads

    def attention(op, *qkv, query_norm=None):
        q, k, v = (each.unflatten(1, (-1, op.head_dim)).transpose(0, 1) for each in qkv)
        if norms := op.norms:
            q = normed(q, query_norm or norms.query, norms.epsilon)
            k = normed(k, norms.key, norms.epsilon)
        if op.rope:
            q, k = rotated(op.rope, q), rotated(op.rope, k)
        if op.growth:
            q = q * (1 + op.growth.rate * (at // op.growth.period).log1p())[:, None]
        visible = (at <= at[:, None]) & (at > at[:, None] - (op.window or len(ids)))
        if cache_type == "int16":
            sinks = values(op.sinks.scores) if op.sinks else None
            hidden = torch.where(visible, 0.0, -torch.inf)
            return cpu_attention.attend(q, k, v, op.scale, hidden, sinks).transpose(0, 1).flatten(1)
        k, v = (
            each.to(cache_type).double().repeat_interleave(len(q) // len(k), 0) for each in (k, v)
        )
        scores = (q @ k.mT * op.scale).masked_fill(~visible, -torch.inf)
        sinks = values(op.sinks.scores) if op.sinks else torch.full([len(q)], -torch.inf)
        shares = torch.cat([scores, sinks[:, None, None].expand(-1, len(ids), 1)], -1).softmax(-1)
        return (shares[..., :-1] @ v).transpose(0, 1).flatten(1)

    def full_attention(op, q, k, v, angles=None):
        q, k, v = (each.unflatten(1, (-1, op.head_dim)).transpose(0, 1) for each in (q, k, v))
        if angles is not None:
            turn = torch.complex(*angles.chunk(2, -1))
            q, k = (torch.complex(*each.chunk(2, -1)) * turn for each in (q, k))
            q, k = (torch.cat([each.real, each.imag], -1) for each in (q, k))
        if cache_type == "int16":
            return cpu_attention.attend(q, k, v, op.scale, 0.0).transpose(0, 1).flatten(1)
        k, v = (each.to(cache_type).double() for each in (k, v))
        return ((q @ k.mT * op.scale).softmax(-1) @ v).transpose(0, 1).flatten(1)

    def shared_attention(op, queries, _):
        keys, kept = results[op.earlier.keys], results[op.earlier.values]
        return attention(op.earlier, queries, keys, kept, query_norm=op.query_norm)

    def gate(op, left, up):
        slope, limit = op.activation.slope, op.activation.limit
        if op.activation.name == "clamped":
            low = left.clamp(max=limit)
            return low * (slope * low).sigmoid() * (up.clamp(-limit, limit) + 1)
        gelu = functional.gelu(left, approximate="tanh")
        forms = {"silu": functional.silu(left), "gelu": gelu, "sigmoid": left.sigmoid()}
        return forms.get(op.activation.name, left) * up

    def head_norm(op, rows):
        return normed(rows.unflatten(-1, (-1, *op.weight.shape)), op.weight, op.epsilon).flatten(-2)

    def convolve(op, rows):
        padded = functional.pad(rows, (0, 0, len(op.taps) - 1, 0))
        total = sum(padded[tap : tap + len(ids)] * values(each) for tap, each in enumerate(op.taps))
        total = total + (values(op.bias) if op.bias else 0)
        return functional.silu(total) if op.then_silu else total

    def delta_rule(op, q, k, v, decays, strengths):
        heads = torch.arange(op.heads)
        own = heads % op.key_heads if op.tiled else heads // (op.heads // op.key_heads)
        q, k = (each.unflatten(1, (-1, 1, op.key_dim))[:, own] for each in (q, k))
        v = v.unflatten(1, (op.heads, 1, -1))
        kept = (values(op.rates) * functional.softplus(decays + values(op.biases))).exp()
        state, answers = torch.zeros(op.heads, op.key_dim, op.value_dim).double(), []
        for t in at:
            state = state * kept[t, :, None, None]
            state = state + k[t].mT @ (
                strengths[t, :, None, None].sigmoid() * (v[t] - k[t] @ state)
            )
            answers.append((q[t] @ state).flatten())
        return torch.stack(answers)

    def dispatch(op, rows, scores):
        shares, experts = scores.softmax(-1).topk(op.per_row)
        shares = shares / shares.sum(-1, True) if op.renormalise else shares
        routes[op] = shares * (values(op.scales)[experts] if op.scales else 1), experts
        return rows[..., None, :].expand(*experts.shape, -1)

    def features(op, rows):
        [each], rows = media.features, rows.clone()
        kept = rows[each.positions] if op.level else 0
        rows[each.positions] = kept + torch.tensor(each.values[:, op.level]).double()
        return rows

    meanings = {
        ops.Embed: lambda op: values(op.table.stack[0])[ids],
        ops.Input: lambda op: torch.tensor(inputs[op.name]).double(),
        ops.FullAttention: full_attention,
        ops.MergeRows: lambda op, rows: rows.reshape(-1, op.width),
        ops.ApplyFeatures: features,
        ops.RmsNorm: lambda op, rows: normed(rows, op.weight, op.epsilon),
        ops.Linear: linear,
        ops.Add: lambda op, left, right: left + right,
        ops.Gate: gate,
        ops.HeadNorm: head_norm,
        ops.LayerNorm: lambda op, rows: functional.layer_norm(
            rows, rows.shape[-1:], values(op.weight), values(op.bias), op.epsilon
        ),
        ops.Gelu: lambda op, rows: functional.gelu(
            rows, approximate="tanh" if op.approximate else "none"
        ),
        ops.RowGate: lambda op, rows, weight: rows * weight.sigmoid(),
        ops.Sigmoid: lambda op, rows: rows.sigmoid(),
        ops.Scale: lambda op, rows: rows * op.factor,
        ops.SoftCap: lambda op, rows: op.cap * (rows / op.cap).tanh(),
        ops.SharedAttention: shared_attention,
        ops.Convolve: convolve,
        ops.DeltaRule: delta_rule,
        ops.SumOverRanks: lambda op, rows: rows,
        ops.Attention: attention,
        ops.ExpertDispatch: dispatch,
        ops.Combine: lambda op, rows, _: (rows * routes[op.dispatch][0][..., None]).sum(-2),
        ops.Select: lambda op, rows: rows,
    }
    routes, results = {}, {}
    for op in graph.ops:
        results[op] = meanings[type(op)](op, *(results[each] for each in op.inputs.values()))
    return results
