"""Estimates the work of encoding a reply, as a weight: one for each token id or logprob."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.serving.service import LIGHT_WEIGHT

# So many of each take about as long to write as one logprob.
_VECTOR_BYTES = 64
_PROMPT_IDS = 32
_BODY_BYTES = 100


class StreamWeights:
    """Weighs the events of each delta of one stream."""

    def __init__(self, requests: Sequence[GenerationRequest], *, repeats_output: bool) -> None:
        self._shows_token_ids = any(request.needs_token_ids for request in requests)
        self._repeats_output = repeats_output
        self._weight_of_choice: Counter[int] = Counter()

    def is_heavy(self, delta: Delta, scores: int) -> bool:
        """Return whether the next delta, which has so many `scores`, needs a thread."""
        weight = scores
        if self._shows_token_ids:
            weight += len(delta.tokens)
        if self._repeats_output:
            self._weight_of_choice[delta.index] += weight
            weight = self._weight_of_choice[delta.index]
        return weight + len(delta.prompt_ids) // _PROMPT_IDS > LIGHT_WEIGHT


def has_long_echo(delta: Delta) -> bool:
    """Return whether even counting the delta's scores needs a thread."""
    return delta.prompt is not None and len(delta.prompt.tokens) > LIGHT_WEIGHT


def is_heavy_reply(deltas: Sequence[Delta], scores: int, body_bytes: int) -> bool:
    """Return whether a whole reply needs a thread. It may repeat parts of the request's body."""
    weight = len(deltas) + scores + body_bytes // _BODY_BYTES
    if weight > LIGHT_WEIGHT:
        return True
    for delta in deltas:
        weight += len(delta.vector) // _VECTOR_BYTES + len(delta.prompt_ids) // _PROMPT_IDS
    return weight > LIGHT_WEIGHT
