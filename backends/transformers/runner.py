"""Runs steps on a transformers model, one sequence at a time, each with a cache of its own."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.runtime.jobs import SamplingJob, jobs_of
from backends.runtime.ledger import LEDGER
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice, Token

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class _Result(NamedTuple):
    logits: torch.Tensor
    cache: Any


def _cache_name(model: Any, names: Container[str]) -> str:
    """Return what a model calls its cache, among the names of its inputs or its outputs."""
    for name in _CACHE_NAMES:
        if name in names:
            return name
    raise StartupError(f"{type(model).__name__} keeps no cache between tokens")


class Sampler(Protocol):
    def sample(
        self, jobs: list[SamplingJob], logits_of: Callable[[slice], NDArray[np.float32]]
    ) -> list[Token]:
        """Sample each job's token. `logits_of` gives the logits for a range of the jobs."""

    def release(self, context: SequenceContext) -> None: ...

    def close(self) -> None: ...


class TransformersRunner:
    def __init__(self, model: Any, vocabulary: int, make_sampler: Callable[[int], Sampler]) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_parameter = _cache_name(model, self._parameters)
        self._caches: dict[SequenceContext, Any] = {}
        self._can_resume_in_chunks = self._resumes_with_several_tokens()
        self._sampler = make_sampler(vocabulary)

    def execute(self, step: list[Slice]) -> list[list[Token]]:
        return [self._sample(slice_, self._compute(slice_)) for slice_ in step]

    def _compute(self, slice_: Slice) -> torch.Tensor:
        """Compute a slice, and return the logits from its first wanted position on."""
        tokens = slice_.tokens[slice_.start : slice_.end]
        rows = max(slice_.end - slice_.logits_from, 1)
        cache = self._caches[slice_.context] if slice_.start else None
        if slice_.start == 0 or self._can_resume_in_chunks:
            result = self._forward(tokens, slice_.start, cache, rows)
        else:
            result = self._forward_token_by_token(tokens, slice_.start, cache, rows)
        self._caches[slice_.context] = result.cache
        return result.logits

    def _forward(self, tokens: Sequence[int], start: int, cache: Any, rows: int) -> _Result:
        """Run the model on tokens at position `start`, keeping the last `rows` of logits."""
        device = self._model.device
        optional = {
            "logits_to_keep": rows,
            "position_ids": torch.arange(start, start + len(tokens), device=device)[None],
        }
        arguments = {name: value for name, value in optional.items() if name in self._parameters}
        if start:
            arguments[self._cache_parameter] = cache
        ids = torch.tensor([list(tokens)], device=device)
        with torch.inference_mode():
            output = self._model(input_ids=ids, use_cache=True, **arguments)
        logits = output.logits[0, -rows:, : self._vocabulary]
        return _Result(logits, cache=output[_cache_name(self._model, output)])

    def _forward_token_by_token(
        self, tokens: Sequence[int], start: int, cache: Any, rows: int
    ) -> _Result:
        last_rows: deque[torch.Tensor] = deque(maxlen=rows)
        for position, token in enumerate(tokens, start):
            logits, cache = self._forward([token], position, cache, 1)
            last_rows.append(logits)
        return _Result(torch.cat(list(last_rows)), cache)

    def _resumes_with_several_tokens(self) -> bool:
        """Test whether the model uses its cache when it is given more than one token.

        Some recurrent models, Mamba among them, then drop their state without an error.
        """
        first_half = [1, 2]
        second_half = [3, 4]
        expected = self._forward(first_half + second_half, 0, None, 2).logits

        def error_of(forward: Callable[..., _Result]) -> float:
            cache = self._forward(first_half, 0, None, 1).cache
            logits = forward(second_half, 2, cache, 2).logits
            return float((logits - expected).nan_to_num().abs().max())

        # Single tokens always resume, so their error is that of rounding.
        rounding_error = error_of(self._forward_token_by_token)
        return error_of(self._forward) <= 4 * rounding_error + 1e-4

    def _sample(self, slice_: Slice, logits: torch.Tensor) -> list[Token]:
        def logits_of(rows: slice) -> NDArray[np.float32]:
            # Some models ban tokens with -inf, which JSON cannot carry as a logprob.
            return logits[rows].float().cpu().clamp(min=-1e30).numpy()

        return self._sampler.sample(jobs_of([slice_]), logits_of)

    def release(self, context: SequenceContext) -> None:
        self._caches.pop(context, None)
        self._sampler.release(context)

    def close(self) -> None:
        LEDGER.release(self)
        self._sampler.close()
        self._caches.clear()
        # The modules refer to each other, so dropping the model would not free its weights.
        self._model.to_empty(device="meta")
        torch.cuda.empty_cache()
