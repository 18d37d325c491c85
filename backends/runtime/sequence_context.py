"""What a runner needs to know about a sequence, besides its tokens."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from backends.contract.sampling import PROCESSED_LOGPROBS, SamplingParams
from backends.runtime.cross_cache import CrossSource
from backends.runtime.dry import DryPenalty
from backends.vision.features import Media

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from backends.weights.lora.factors import PackedAdapter

# Below this, dividing by the temperature overflows; the result is the best token anyway.
GREEDY_BELOW = 1e-5
# llama.cpp's default.
_XTC_THRESHOLD = 0.1


@dataclass(eq=False)
class SequenceContext:
    """A sequence's sampling settings and media. Runners tell sequences apart by it."""

    params: SamplingParams
    key: int
    stop_ids: tuple[int, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    probe_ids: tuple[int, ...] = ()
    # Takes a number of drafted tokens. Gives a bit for each token that may follow them, or None
    # if all may.
    allowed_tokens: Callable[[int], NDArray[np.int32] | None] | None = None
    media: Media | None = None
    adapter: PackedAdapter | None = None
    # Where the second text of a pair starts, for a model that tells the two apart.
    second_segment: int | None = None
    # The first position that a model pools.
    pooled_from: int = 0
    # Tokens that the model's files say it must never write.
    suppressed_ids: Collection[int] = ()
    dry: DryPenalty | None = None
    cross_source: CrossSource | None = None
    # Whisper's rule: the tokens from this one on are timestamps, and one is due whenever together
    # they are likelier than any other token. It needs `allowed_tokens`, and sampled tokens are
    # then scored after all masks.
    first_timestamp: int = 0

    @property
    def biases(self) -> dict[int, float]:
        return {**self.params.logit_bias, **dict.fromkeys(self.suppressed_ids, -math.inf)}

    @property
    def inverse_temperature(self) -> float:
        """One over the temperature, or 0 for greedy decoding."""
        temperature = 1.0 if self.params.temperature is None else self.params.temperature
        return 0.0 if temperature < GREEDY_BELOW else 1 / temperature

    @property
    def processes_logprobs(self) -> bool:
        """Whether a drawn token is scored in the distribution that it was drawn from."""
        return self.logprobs is not None and self.params.logprobs_mode == PROCESSED_LOGPROBS

    @property
    def top_p(self) -> float:
        return 1.0 if self.params.top_p is None else self.params.top_p

    @property
    def filters_early(self) -> bool:
        """Whether all filters come before the temperature, in llama.cpp's order."""
        return bool(self.params.llama_cpp_samplers)

    @property
    def typical_p(self) -> float:
        return 1.0 if self.params.typical_p is None else self.params.typical_p

    @property
    def xtc_threshold(self) -> float:
        return _XTC_THRESHOLD if self.params.xtc_threshold is None else self.params.xtc_threshold

    def top_k(self, vocabulary: int) -> int:
        """Return how many tokens are candidates, or 0 for all."""
        top_k = self.params.top_k or 0
        return top_k if 0 < top_k < vocabulary else 0


def noise_key(seed: int, choice: int) -> int:
    """Return the key of one choice's sampling noise."""
    digest = hashlib.sha256(f"{seed}/{choice}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
