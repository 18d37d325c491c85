"""The distribution that a token is drawn from, written out in NumPy."""

import numpy as np

from tests.support.llama_cpp_samplers import SETTINGS, kept_tokens

PROCESSED = {"logprobs_mode": "processed_logprobs"}
_LLAMA_CPP = {"typical_p", "top_n_sigma", "xtc_probability"}
# Each has another way through the kernels.
FILTERS = [
    {},
    {"temperature": 0.7},
    {"temperature": 0.01},
    {"top_k": 1},
    {"top_k": 5, "temperature": 2},
    {"top_p": 0.6, "temperature": 0.5},
    {"min_p": 0.2},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    {"temperature": 0, "top_k": 3, "top_p": 0.1, "min_p": 0.5},
    *SETTINGS,
]


def processed_logprobs(logits, temperature=1, **filters):
    """`logits` have their penalties, biases and masks."""
    logits = np.asarray(logits, np.float64)
    scaled = logits / (temperature or 1)
    if filters.keys() & _LLAMA_CPP:
        kept = kept_tokens(logits, **filters)
    elif temperature and filters:
        kept = kept_tokens(scaled, **filters)
    else:
        kept = np.arange(len(logits))
    logprobs = np.full(len(logits), -np.inf)
    logprobs[kept] = scaled[kept] - np.logaddexp.reduce(scaled[kept])
    return logprobs
