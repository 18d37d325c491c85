"""Attention with the rounding of the CPU's 16-bit cache, so that references can be close."""

import torch

CHUNK = 256
LARGEST_SHORT, LARGEST_VALUE, LONGEST_VECTOR = 32_512, 16_383, 46_000


def in_steps(values, step):
    step = step.clamp(min=1e-30)
    return (values / step).round() * step


def peaks(rows):
    return rows.abs().amax(-1, keepdim=True)


def bounded_steps(rows):
    lengths = rows.norm(dim=-1, keepdim=True)
    return torch.maximum(peaks(rows) / LARGEST_SHORT, lengths / LONGEST_VECTOR)


def bounded(rows):
    """Round queries or keys."""
    return in_steps(rows, bounded_steps(rows))


def mixed(shares, values, scales, largest_value):
    """Return `shares @ values`, where the shares take on the values' scales and are rounded."""
    scales = scales.clamp(min=1e-30)
    largest_total = (2**31 - 1) // largest_value - CHUNK
    rounded = []
    for chunk in (shares * scales.mT).split(CHUNK, -1):
        totals = chunk.sum(-1, keepdim=True)
        step = torch.maximum(peaks(chunk) / LARGEST_SHORT, totals / largest_total)
        rounded.append(in_steps(chunk, step))
    return torch.cat(rounded, -1) @ (values / scales).round()


def attend(queries, keys, values, scale, hidden, sinks=None, cap=None):
    """All are [..., head, position, dimension]. `hidden` is added to the scores.

    Values that are narrower than the keys are their latent, and are rounded with them.
    """
    group = queries.shape[-3] // keys.shape[-3]
    keys, values = (each.repeat_interleave(group, -3) for each in (keys, values))
    scores = bounded(queries) @ bounded(keys).mT * scale
    scores = (cap * (scores / cap).tanh() if cap else scores) + hidden
    rounding = peaks(values) / LARGEST_VALUE, LARGEST_VALUE
    if values.shape[-1] < keys.shape[-1]:
        rounding = bounded_steps(keys), LARGEST_SHORT
    if sinks is None:
        return mixed(scores.softmax(-1), values, *rounding)
    with_sinks = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return mixed(with_sinks.softmax(-1)[..., :-1], values, *rounding)


def attend_to_latent(queries, keys, expansion, latent, scale, hidden):
    """The cache has the latent, and not the keys and values that `expansion` makes of it."""
    heads, length = queries.shape[-3:-1]
    latent = latent.reshape(1, 1, length, -1)
    by_head = expansion.weight.unflatten(0, (heads, -1))
    # The rotated part of a key is the same for all heads.
    plain = int((keys[0, 0] != keys[0, 1]).any(0).sum())
    to_keys, to_values = by_head[:, :plain], by_head[:, plain:]
    queries = torch.cat([queries[..., plain:], queries[..., :plain] @ to_keys], -1)
    keys = torch.cat([keys[:, :1, :, plain:], latent], -1)
    return attend(queries, keys, latent, scale, hidden) @ to_values.mT
