"""The rows that `trainable_token_indices` trains in an embedding or a head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backends.contract.errors import StartupError
from backends.weights.tensors import Bytes, StoredTensor

_VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class TokenRows:
    """PEFT calls these rows a delta, but they take the place of the base's."""

    ids: Sequence[int]
    rows: StoredTensor

    def merged(self, name: str, base: StoredTensor) -> StoredTensor:
        """Return the matrix with these rows. Those past its end are added tokens."""
        if base.shape[1:] != self.rows.shape[1:]:
            raise StartupError(
                f"the adapter's rows of {name} are {self.rows.shape}, and its base's {base.shape}"
            )
        stored_count, width = base.shape
        count = max(stored_count, max(self.ids) + 1)
        trained = set(self.ids)
        for token in range(stored_count, count):
            if token not in trained:
                raise StartupError(
                    f"the adapter adds the token {token}, but has no row for it in {name}; "
                    "save it with save_embedding_layers=True"
                )
        # As in an update, bfloat16 would round much of the training away.
        is_float32 = base.format == "F32"
        dtype = np.float32 if is_float32 else np.float16

        def read() -> Bytes:
            result = np.empty((count, width), dtype)
            step = max(1, _VALUES_AT_ONCE // width)
            with np.errstate(over="ignore"):
                for start in range(0, stored_count, step):
                    part = slice(start, min(start + step, stored_count))
                    result[part] = base.rows(part).floats()
                result[list(self.ids)] = self.rows.floats()
            if not np.isfinite(result).all():
                raise StartupError("the adapter makes a weight too large, or not a number")
            return result.view(np.uint8)

        return StoredTensor("F32" if is_float32 else "F16", (count, width), read)
