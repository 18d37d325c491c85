"""The DRY penalty, which lowers each token that would extend a repetition.

It is found on the host, so every runner adds the same numbers to its logits.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from backends.contract.errors import RequestError
from backends.contract.sampling import LONGEST_BREAKER, LONGEST_REPETITION, NO_LIMIT, SamplingParams

# llama.cpp's defaults.
_BASE = 1.75
_ALLOWED_LENGTH = 2
_BREAKERS = ("\n", ":", '"', "*")
_LARGEST_PENALTY = 1e30
_NO_TOKEN = -1


class Biases(NamedTuple):
    tokens: NDArray[np.int32]
    values: NDArray[np.float32]


NO_BIASES = Biases(np.zeros(0, np.int32), np.zeros(0, np.float32))


class DryPenalty:
    def __init__(self, params: SamplingParams, token_bytes: Callable[[int], bytes] | None) -> None:
        base = _BASE if params.dry_base is None else params.dry_base
        allowed = params.dry_allowed_length
        self._allowed_length = _ALLOWED_LENGTH if allowed is None else allowed
        self._window = None if params.dry_penalty_last_n == NO_LIMIT else params.dry_penalty_last_n
        # By how far a repetition is beyond the allowed length. `pow` differs between machines.
        powers = np.cumprod([params.dry_multiplier or 0.0, *[base] * LONGEST_REPETITION])
        self._biases = -np.minimum(powers, _LARGEST_PENALTY).astype(np.float32)

        given = params.dry_sequence_breakers
        breakers = _BREAKERS if given is None else given
        if breakers and token_bytes is None:
            message = "dry_sequence_breakers need a tokenizer; give an empty list"
            raise RequestError(message, param="dry_sequence_breakers")
        self._token_bytes = token_bytes or (lambda token: b"")
        self._breakers = [breaker.encode(errors="replace") for breaker in breakers]
        self._any_breaker = re.compile(b"|".join(map(re.escape, self._breakers)) or b"(?!)")

    def biases(self, tokens: array[int], length: int) -> Biases:
        """Return what to add to the logits of the token that follows the first `length`."""
        first = max(0, length - self._window) if self._window else 0
        recent = tokens[first:length]
        longest = self._tokens_since_a_breaker(recent)
        if len(recent) <= self._allowed_length or longest < self._allowed_length:
            return NO_BIASES
        followers, lengths = _repetitions(np.array(recent, np.int32), longest, self._allowed_length)
        is_penalised = np.array([not self._is_breaker(token) for token in followers.tolist()], bool)
        excess = lengths[is_penalised] - self._allowed_length
        return Biases(followers[is_penalised], self._biases[excess])

    def _is_breaker(self, token: int) -> bool:
        return self._any_breaker.search(self._token_bytes(token)) is not None

    def _tokens_since_a_breaker(self, recent: array[int]) -> int:
        """Count the tokens after the one in which the last breaker ends, as far as they matter."""
        pieces = list(map(self._token_bytes, recent[-LONGEST_REPETITION - 4 * LONGEST_BREAKER :]))
        text = b"".join(pieces)
        ends = [text.rfind(breaker) + len(breaker) for breaker in self._breakers if breaker in text]
        bytes_since = len(text) - max(ends, default=0)
        whole_tokens = np.cumsum([len(piece) for piece in reversed(pieces)]) <= bytes_since
        return min(int(whole_tokens.sum()), LONGEST_REPETITION)


def _repetitions(
    tokens: NDArray[np.int32], longest: int, shortest: int
) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Return each token that has followed an ending of `tokens`, and the longest such ending."""
    padded = np.concatenate([np.full(longest, _NO_TOKEN, np.int32), tokens])
    # Row i has the tokens before position i, the nearest first.
    before = sliding_window_view(padded, longest)[:, ::-1]
    ending = before[-1]
    positions = np.flatnonzero(before[:-1, 0] == ending[0])
    is_same = before[positions] == ending
    lengths = np.where(is_same.all(axis=1), longest, is_same.argmin(axis=1))
    longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths >= shortest)]
    followers, firsts = np.unique(tokens[positions[longest_first]], return_index=True)
    return followers, lengths[longest_first[firsts]]
