"""Runs steps on a transformers model, one sequence at a time, each with a cache of its own."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.runtime.jobs import Job, jobs_of
from backends.runtime.ledger import LEDGER
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice, Token

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# Logits, and the cache to go on from.
_Result = tuple[torch.Tensor, Any]


def _no_cache(model: Any) -> StartupError:
    return StartupError(f"{type(model).__name__} keeps no cache between tokens")


class Sampler(Protocol):
    def sample(
        self, jobs: list[Job], logits_of: Callable[[slice], NDArray[np.float32]]
    ) -> list[Token]:
        """`logits_of` takes a range of the jobs."""

    def release(self, context: SequenceContext) -> None: ...

    def close(self) -> None: ...


class TransformersRunner:
    def __init__(self, model: Any, vocabulary: int, make_sampler: Callable[[int], Sampler]) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._accepts = inspect.signature(model.forward).parameters
        if not (names := [name for name in _CACHE_NAMES if name in self._accepts]):
            raise _no_cache(model)
        self._cache_name = names[0]
        self._caches: dict[SequenceContext, Any] = {}
        self._resumes = self._resumes_with_several_tokens()
        self._sampler = make_sampler(vocabulary)

    def execute(self, step: list[Slice]) -> list[list[Token]]:
        return [self._sample(piece, self._forward(piece)) for piece in step]

    def _forward(self, piece: Slice) -> torch.Tensor:
        """The logits from the slice's first wanted position on."""
        tokens, rows = piece.tokens[piece.start : piece.end], max(piece.end - piece.logits_from, 1)
        cache = self._caches[piece.context] if piece.start else None
        run = self._run if self._resumes or not piece.start else self._run_singly
        logits, self._caches[piece.context] = run(tokens, piece.start, cache, rows)
        return logits

    def _run(self, tokens: Sequence[int], start: int, cache: Any, rows: int) -> _Result:
        device = self._model.device
        optional = {
            "logits_to_keep": rows,
            "position_ids": torch.arange(start, start + len(tokens), device=device)[None],
        }
        arguments = {name: value for name, value in optional.items() if name in self._accepts}
        if start:
            arguments[self._cache_name] = cache
        ids = torch.tensor([list(tokens)], device=device)
        with torch.inference_mode():
            output = self._model(input_ids=ids, use_cache=True, **arguments)
        if not (caches := [output[name] for name in _CACHE_NAMES if name in output]):
            raise _no_cache(self._model)
        return output.logits[0, -rows:, : self._vocabulary], caches[0]

    def _run_singly(self, tokens: Sequence[int], start: int, cache: Any, rows: int) -> _Result:
        kept: deque[torch.Tensor] = deque(maxlen=rows)
        for position, token in enumerate(tokens, start):
            logits, cache = self._run([token], position, cache, 1)
            kept.append(logits)
        return torch.cat(list(kept)), cache

    def _resumes_with_several_tokens(self) -> bool:
        """Some recurrent models, Mamba among them, then drop their state without a word."""
        tokens = [1, 2, 3, 4]
        whole, _ = self._run(tokens, 0, None, 2)

        def error(run: Callable[..., _Result]) -> float:
            logits, _ = run(tokens[2:], 2, self._run(tokens[:2], 0, None, 1)[1], 2)
            return float((logits - whole).nan_to_num().abs().max())

        # Single tokens always resume, so their error is that of rounding.
        return error(self._run) <= 4 * error(self._run_singly) + 1e-4

    def _sample(self, piece: Slice, logits: torch.Tensor) -> list[Token]:
        # Some models ban tokens with -inf, which JSON cannot carry as a logprob.
        return self._sampler.sample(
            jobs_of([piece]), lambda rows: logits[rows].float().cpu().clamp(min=-1e30).numpy()
        )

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
