"""Runs an encoder, such as a vision tower, on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from backends.contract.fingerprint import fingerprint_of
from backends.cpu.arena import Arena
from backends.cpu.kernels.isa import Isa
from backends.cpu.ops import encoder_handlers
from backends.cpu.ops.recorder import Recorder
from backends.cpu.precision import Precision
from backends.cpu.program import Program
from backends.cpu.rows import Rows, fixed_rowset
from backends.cpu.team import Team
from backends.cpu.weights import WeightLoader
from backends.models.encoder import Encoder, NamedRows
from backends.runtime.evaluation import evaluate_encoder
from backends.runtime.fusion import fuse
from backends.runtime.group import ALONE
from backends.runtime.loaded import weight_formats

# The decoder's options do not apply, so features depend on the weights alone.
_PRECISION = Precision(least_activation_bits=16)
# About one layer. A run can stop only between two such parts.
_INSTRUCTIONS_AT_ONCE = 16


def cpu_fingerprint(encoder: Encoder) -> str:
    return fingerprint_of("cpu", weight_formats(encoder.tensors))


class CpuEncoder:
    """Only the weights stay in memory. Each run records a program for its own number of rows."""

    def __init__(self, encoder: Encoder, isa: Isa, threads: int) -> None:
        self.fingerprint = cpu_fingerprint(encoder)
        self._encoder = fuse(encoder, ALONE)
        self._isa = isa
        self._threads = threads
        self._arena = Arena()
        with ThreadPoolExecutor(threads) as pool:
            self._weights = WeightLoader(isa, _PRECISION, self._arena, pool)
            # The first run loads every weight and compiles every kernel.
            self.run(encoder.blank_inputs(), raise_if_cancelled=lambda: None)

    def run(self, inputs: NamedRows, raise_if_cancelled: Callable[[], None]) -> NamedRows:
        with closing(Arena()) as arena:
            program = Program(arena)
            recorder = Recorder(self._encoder, program, self._isa, self._weights)
            given = self._copy_in(recorder, inputs)
            outputs = evaluate_encoder(self._encoder, encoder_handlers(recorder), given)
            self._weights.wait()
            with closing(Team(program, self._isa, self._threads, recorder.scratch_bytes)) as team:
                for start in range(0, len(program.instructions), _INSTRUCTIONS_AT_ONCE):
                    raise_if_cancelled()
                    team.run(start, start + _INSTRUCTIONS_AT_ONCE)
            return {name: np.array(rows.as_array()) for name, rows in outputs.items()}

    def close(self) -> None:
        self._arena.close()

    def _copy_in(self, recorder: Recorder, inputs: NamedRows) -> dict[str, Rows]:
        rowset = fixed_rowset(recorder.program, self._isa, self._encoder.count_rows(inputs))
        copies = {}
        for name, values in inputs.items():
            copies[name] = recorder.new(values.shape[1], rowset)
            copies[name].as_array()[:] = values
        return copies
