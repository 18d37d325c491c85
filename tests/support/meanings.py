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
    if media and media.stand_in is not None:
        ids = torch.tensor(ids)
        ids[media.features[0].positions] = media.stand_in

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

    def head_linear(op, rows):
        stack = torch.stack([values(each) for each in op.matrix.stack])
        return (stack @ rows.unflatten(1, (op.heads, -1, 1))).flatten(1)

    def rotated(rope, heads, positions=at):
        angles = positions[:, None] * torch.tensor(rope.inverse_frequencies).double()
        first = torch.arange(len(rope.inverse_frequencies))
        second, heads = first + len(first) + rope.gap, heads.clone()
        turned = torch.complex(heads[..., first], heads[..., second])
        turned *= torch.polar(torch.full_like(angles, rope.amplitude), angles)
        heads[..., first], heads[..., second] = turned.real, turned.imag
        return heads

    def pick_runs(op, queries, keys):
        """Return which positions each token sees."""
        ends = at[op.run - 1 :: op.run]
        heads = rotated(op.rope, queries.unflatten(1, (op.heads, -1)).transpose(0, 1))
        scores = (heads @ rotated(op.rope, keys[ends], ends + 1 - op.run).T).relu().sum(0)
        scores = scores.masked_fill(ends > at[:, None], -1)
        picked = best(scores, op.count)
        is_picked = (picked[..., None] == at // op.run).any(1)
        return is_picked | (at >= (at[:, None] + 1) // op.run * op.run)

    def hidden_scores(op):
        """Return what is added to the scores."""
        newest = at.clone()
        for run in media.whole_runs if media and op.sees_whole_runs else ():
            newest[run] = run[-1]
        visible = (at <= newest[:, None]) & (at > at[:, None] - (op.window or len(ids)))
        if op.picks:
            visible &= results[op.picks]
        hidden = torch.where(visible, 0.0, -torch.inf)
        if bias := op.bias:
            distances = (at - at[:, None]).clamp(-bias.reach, bias.reach) + bias.reach
            return hidden + values(bias.values).view(op.heads, -1)[:, distances]
        return hidden

    def attention(op, queries, *_, query_norm=None):
        qkv = queries, results[op.keys], results[op.values or op.keys]
        q, k, v = (each.unflatten(1, (-1, op.head_dim)).transpose(0, 1) for each in qkv)
        if norms := op.norms:
            q = normed(q, query_norm or norms.query, norms.epsilon)
            k = normed(k, norms.key, norms.epsilon)
        if op.rope:
            q, k = rotated(op.rope, q), rotated(op.rope, k)
        if op.growth:
            q = q * (1 + op.growth.rate * (at // op.growth.period).log1p())[:, None]
        v = v[..., -op.value_dim :]
        sinks = values(op.sinks.scores) if op.sinks else torch.full([len(q)], -torch.inf)
        if cache_type == "int16":
            mixed = cpu_attention.attend(q, k, v, op.scale, hidden_scores(op), sinks, op.cap)
            return mixed.transpose(0, 1).flatten(1)
        k, v = (
            each.to(cache_type).double().repeat_interleave(len(q) // len(k), 0) for each in (k, v)
        )
        scores = q @ k.mT * op.scale
        scores = (op.cap * (scores / op.cap).tanh() if op.cap else scores) + hidden_scores(op)
        shares = torch.cat([scores, sinks[:, None, None].expand(-1, len(ids), 1)], -1).softmax(-1)
        return (shares[..., :-1] @ v).transpose(0, 1).flatten(1)

    def full_attention(op, q, k, v, *_):
        angles, rows = results.get(op.angles), torch.arange(len(q))
        hidden = 0.0
        if op.windows:
            first, last = results[op.windows].chunk(2, -1)
            hidden = torch.where((first <= rows) & (rows <= last), 0.0, -torch.inf)
        q, k, v = (each.unflatten(1, (-1, op.head_dim)).transpose(0, 1) for each in (q, k, v))
        if angles is not None:
            turn = torch.complex(*angles.chunk(2, -1))
            q, k = (torch.complex(*each.chunk(2, -1)) * turn for each in (q, k))
            q, k = (torch.cat([each.real, each.imag], -1) for each in (q, k))
        if cache_type == "int16":
            return cpu_attention.attend(q, k, v, op.scale, hidden).transpose(0, 1).flatten(1)
        k, v = (each.to(cache_type).double() for each in (k, v))
        return ((q @ k.mT * op.scale + hidden).softmax(-1) @ v).transpose(0, 1).flatten(1)

    def shared_attention(op, queries, _):
        return attention(op.earlier, queries, query_norm=op.query_norm)

    def gate(op, left, up):
        slope, limit = op.activation.slope, op.activation.limit
        if op.activation.name == "clamped":
            low = left.clamp(max=limit)
            return low * (slope * low).sigmoid() * (up.clamp(-limit, limit) + 1)
        gelu = functional.gelu(left, approximate="tanh")
        forms = {"silu": functional.silu(left), "gelu": gelu, "sigmoid": left.sigmoid()}
        forms |= {"erf_gelu": functional.gelu(left), "relu": left.relu()}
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

    def selective_scan(op, q, k, v, decays):
        own = torch.arange(op.heads) // (op.heads // op.key_heads)
        q, k = (each.unflatten(1, (-1, 1, op.key_dim))[:, own] for each in (q, k))
        v = v.unflatten(1, (op.heads, 1, -1))
        steps = functional.softplus(decays + values(op.biases))[..., None, None]
        rates, skips = (values(each)[:, None, None] for each in (op.rates, op.skips))
        state, answers = 0, []
        for t in at:
            state = state * (rates * steps[t]).exp() + k[t].mT @ (steps[t] * v[t])
            answers.append((q[t] @ state + skips * v[t]).flatten())
        return torch.stack(answers)

    def in_parts(rows, count):
        return rows.unflatten(-1, (count, -1))

    def part_norm(op, rows):
        parts = in_parts(rows, op.parts)
        parts = functional.rms_norm(parts, parts.shape[-1:], eps=op.epsilon)
        return parts.flatten(-2) * values(op.weight)

    def concat(op, left, right):
        return torch.cat([in_parts(left, op.parts), in_parts(right, op.parts)], -1).flatten(-2)

    def row_gate(op, rows, gates):
        return (in_parts(rows, op.gate.width) * gates.sigmoid()[..., None]).flatten(-2)

    def best(scores, count):
        """Of equal scores, the first wins."""
        return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]

    def sigmoid_choice(routing, scores, count):
        ranks = in_parts(scores.sigmoid() + values(routing.bias), routing.groups)
        kept = best(ranks.topk(2).values.sum(-1), routing.kept_groups)
        is_kept = functional.one_hot(kept, routing.groups).any(-2)
        experts = best(ranks.masked_fill(~is_kept[..., None], -torch.inf).flatten(-2), count)
        return scores.sigmoid().gather(-1, experts), experts

    def dispatch(op, rows, scores):
        experts = best(scores, op.per_row)
        shares = scores.softmax(-1).gather(-1, experts)
        if op.sigmoid:
            shares, experts = sigmoid_choice(op.sigmoid, scores, op.per_row)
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
        ops.LookUp: lambda op, rows: values(op.table.stack[0])[rows[:, 0].long()],
        ops.Standardise: lambda op, rows: (rows - values(op.mean)) * values(op.scale),
        ops.Clamp: lambda op, rows: rows.clamp(op.low, op.high),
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
        ops.RowGate: row_gate,
        ops.Columns: lambda op, rows: rows[..., op.order],
        ops.Concat: concat,
        ops.AddParts: lambda op, rows: in_parts(rows, op.parts).sum(-2),
        ops.PartTotals: lambda op, rows: in_parts(rows, op.parts).sum(-1),
        ops.PartNorm: part_norm,
        ops.SignedRoot: lambda op, rows: rows.abs().clamp(min=op.least).sqrt() * rows.sign(),
        ops.HeadLinear: head_linear,
        ops.PickRuns: pick_runs,
        ops.SelectiveScan: selective_scan,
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
