"""Estimates the work of encoding a reply, as a cost: one for each token id or logprob."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.serving.service import LIGHT_COST

# Each of these amounts takes about as long to write as one logprob.
_VECTOR_BYTES = 64
_PROMPT_IDS = 32
_BODY_BYTES = 100


class StreamCost:
    """Estimates the cost of the events of each delta of one stream."""

    def __init__(self, requests: Sequence[GenerationRequest], *, repeats_output: bool) -> None:
        self._shows_token_ids = any(request.needs_token_ids for request in requests)
        self._repeats_output = repeats_output
        self._cost_of_choice: Counter[int] = Counter()

    def is_heavy(self, delta: Delta, scores: int) -> bool:
        """Return whether the next delta, with its count of `scores`, needs a thread."""
        cost = scores
        if self._shows_token_ids:
            cost += len(delta.tokens)
        if self._repeats_output:
            self._cost_of_choice[delta.index] += cost
            cost = self._cost_of_choice[delta.index]
        return cost + len(delta.prompt_ids) // _PROMPT_IDS > LIGHT_COST


def has_long_echo(delta: Delta) -> bool:
    """Return whether even counting the delta's scores needs a thread."""
    return delta.prompt is not None and len(delta.prompt.tokens) > LIGHT_COST


def is_heavy_reply(deltas: Sequence[Delta], scores: int, body_bytes: int) -> bool:
    """Return whether a whole reply needs a thread. It may repeat parts of the request's body."""
    cost = len(deltas) + scores + body_bytes // _BODY_BYTES
    if cost > LIGHT_COST:
        return True
    for delta in deltas:
        cost += len(delta.vector) // _VECTOR_BYTES + len(delta.prompt_ids) // _PROMPT_IDS
    return cost > LIGHT_COST
