"""Runs steps on a transformers model, one sequence at a time, each with a cache of its own."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch

from backends.contract.errors import StartupError
from backends.cpu.arena import Arena, address
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.sampling import SCRATCH_ROWS
from backends.cpu.ops import Rows
from backends.cpu.program import Buffer, Program
from backends.cpu.sampler import Sampler
from backends.cpu.team import Team
from backends.cpu.weights import row_stride
from scheduler.step import Slice, Token

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class TransformersRunner:
    def __init__(self, model: Any, vocabulary: int, isa: Isa, logits_chunk_size: int) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._accepts = inspect.signature(model.forward).parameters
        if not (names := [name for name in _CACHE_NAMES if name in self._accepts]):
            raise StartupError(f"{type(model).__name__} keeps no cache between tokens")
        self._cache_name = names[0]
        # Tokens are drawn by the same kernel as on our own decoder.
        program, stride = Program(Arena()), row_stride(vocabulary)
        self._sampler = Sampler(program, isa, logits_chunk_size, vocabulary)
        logits = program.arena.zeros(logits_chunk_size * stride // 4, np.float32)
        self._logits = logits.reshape(logits_chunk_size, -1)
        self._sampler.record_sampling(
            Rows(Buffer(address(logits)), vocabulary, self._sampler.rowset)
        )
        self._team = Team(program, isa, 1, SCRATCH_ROWS * stride)

    def execute(self, step: list[Slice]) -> list[list[Token]]:
        return [self._sample(piece, self._forward(piece)) for piece in step]

    def _forward(self, piece: Slice) -> torch.Tensor:
        """The logits from the slice's first wanted position on."""
        state, rows = piece.context.runner_state, max(piece.end - piece.logits_from, 1)
        device = self._model.device
        optional = {
            "logits_to_keep": rows,
            "position_ids": torch.arange(piece.start, piece.end, device=device)[None],
        }
        arguments = {name: value for name, value in optional.items() if name in self._accepts}
        if piece.start:
            arguments[self._cache_name] = state[self]
        tokens = torch.tensor([piece.tokens[piece.start : piece.end].tolist()], device=device)
        with torch.inference_mode():
            output = self._model(input_ids=tokens, use_cache=True, **arguments)
        state[self] = next(output[name] for name in _CACHE_NAMES if name in output)
        logits: torch.Tensor = output.logits[0, -rows:, : self._vocabulary]
        return logits

    def _sample(self, piece: Slice, logits: torch.Tensor) -> list[Token]:
        tokens: list[Token] = []
        jobs = [(0, piece, position) for position in range(piece.logits_from, piece.logits_end)]
        for chunk in self._sampler.chunks(jobs):
            rows = logits[len(tokens) : len(tokens) + len(chunk)].float().cpu()
            # Some models ban tokens with -inf, which JSON cannot carry as a logprob.
            self._logits[: len(chunk), : self._vocabulary] = rows.clamp(min=-1e30).numpy()
            self._sampler.load(chunk)
            self._team.run(0, 1)
            tokens += [self._sampler.result(index, job) for index, job in enumerate(chunk)]
        return tokens

    def close(self) -> None:
        self._team.close()
