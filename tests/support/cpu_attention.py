"""Attention with the rounding of the CPU's 16-bit cache, so that references can be close."""

import torch

CHUNK = 256
LARGEST_SHORT, LARGEST_VALUE, LONGEST_VECTOR = 32_512, 16_383, 46_000
LARGEST_TOTAL = (2**31 - 1) // LARGEST_VALUE - CHUNK


def in_steps(values, step):
    step = step.clamp(min=1e-30)
    return (values / step).round() * step


def peaks(rows):
    return rows.abs().amax(-1, keepdim=True)


def bounded(rows):
    """Round queries or keys."""
    lengths = rows.norm(dim=-1, keepdim=True)
    return in_steps(rows, torch.maximum(peaks(rows) / LARGEST_SHORT, lengths / LONGEST_VECTOR))


def mixed(shares, values):
    """Return `shares @ values`, where the shares take on the values' scales and are rounded."""
    scales = (peaks(values) / LARGEST_VALUE).clamp(min=1e-30)
    rounded = []
    for chunk in (shares * scales.mT).split(CHUNK, -1):
        totals = chunk.sum(-1, keepdim=True)
        step = torch.maximum(peaks(chunk) / LARGEST_SHORT, totals / LARGEST_TOTAL)
        rounded.append(in_steps(chunk, step))
    return torch.cat(rounded, -1) @ (values / scales).round()


def attend(queries, keys, values, scale, hidden, sinks=None, cap=None):
    """All are [..., head, position, dimension]. `hidden` is added to the scores."""
    group = queries.shape[-3] // keys.shape[-3]
    keys, values = (each.repeat_interleave(group, -3) for each in (keys, values))
    scores = bounded(queries) @ bounded(keys).mT * scale
    scores = (cap * (scores / cap).tanh() if cap else scores) + hidden
    if sinks is None:
        return mixed(scores.softmax(-1), values)
    with_sinks = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return mixed(with_sinks.softmax(-1)[..., :-1], values)
