"""llama.cpp's chain of samplers, written out in NumPy."""

import numpy as np

# Each has another way through the kernels.
SETTINGS = [
    {"typical_p": 0.3},
    {"typical_p": 0.9, "top_k": 30, "top_p": 0.7, "temperature": 1.6},
    {"typical_p": 0.2, "temperature": 0},
    {"top_n_sigma": 1.2, "temperature": 2},
    {"top_n_sigma": 1, "top_k": 200, "min_p": 0.2},
    {"xtc_probability": 1, "xtc_threshold": 0.01},
    {"xtc_probability": 1, "top_k": 6, "temperature": 0},
    {"xtc_probability": 1, "xtc_threshold": 0.05, "typical_p": 0.95, "top_k": 40, "min_p": 0.1},
]


def _softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def kept_tokens(logits, top_n_sigma=0, top_k=0, typical_p=1, top_p=1, min_p=0, **xtc):
    """The tokens that pass all filters, the best first. XTC takes part if it has any chance."""
    logits = np.asarray(logits, np.float64)
    kept = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]
    if top_n_sigma:
        kept = kept[logits[kept] >= logits.max() - top_n_sigma * logits[kept].std()]
    kept = kept[: top_k or None]
    if typical_p < 1:
        shares = _softmax(logits[kept])
        entropy = -(shares * np.log(shares)).sum()
        order = np.argsort(np.abs(-np.log(shares) - entropy))
        kept = kept[np.sort(order[np.cumsum(shares[order]) - shares[order] <= typical_p])]
    shares = _softmax(logits[kept])
    kept = kept[(np.cumsum(shares) - shares < top_p) & (shares >= min_p * shares[0])]
    if xtc.get("xtc_probability"):
        top_choices = (_softmax(logits[kept]) >= xtc.get("xtc_threshold", 0.1)).sum()
        kept = kept[max(0, top_choices - 1) :]
    return kept


def drawn_token(logits, noise, temperature=1, **filters):
    kept = kept_tokens(logits, **filters)
    if temperature == 0:
        return kept[0]
    if not filters.get("top_k"):
        kept = np.sort(kept)
    return kept[np.searchsorted(np.cumsum(_softmax(logits[kept] / temperature)), noise)]


def dry_penalties(history, vocabulary, multiplier, base=1.75, allowed=2):
    """Without sequence breakers."""
    penalties = np.zeros(vocabulary)
    for position, token in enumerate(history):
        length = 0
        while length < position and history[position - 1 - length] == history[-1 - length]:
            length += 1
        if length >= allowed:
            penalties[token] = max(penalties[token], multiplier * base ** (length - allowed))
    return penalties
