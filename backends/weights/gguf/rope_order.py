"""The two orders of a head's rows of queries or keys.

A GGUF file has the two dimensions that rotate together side by side, and we keep them half a head
apart, as transformers does.
"""

from __future__ import annotations

import numpy as np

from backends.weights.tensors import StoredTensor


def side_by_side(tensor: StoredTensor, head_dim: int) -> StoredTensor:
    halves = np.arange(tensor.shape[0]).reshape(-1, 2, head_dim // 2)
    return tensor.rows(halves.transpose(0, 2, 1).ravel())


def half_a_head_apart(tensor: StoredTensor, head_dim: int) -> StoredTensor:
    pairs = np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2)
    return tensor.rows(pairs.transpose(0, 2, 1).ravel())
