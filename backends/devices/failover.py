"""Watches a GPU's steps. When it breaks, a CPU takes over, or else new work is turned away."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from backends.contract.errors import RequestError, StartupError, UnavailableError, one_line
from backends.runtime.loaded import LoadedRunner
from backends.runtime.sequence_context import SequenceContext
from backends.runtime.sizing import Sizes
from scheduler.step import CacheLostError, Slice, SliceResult, StepTooLargeError

log = logging.getLogger("tidemill.model")

# Without a fallback, this many failed steps in a row take the GPU out of service.
FAILURES_TO_GIVE_UP = 3


def describe(error: Exception) -> str:
    """Put an error on one line, with its type unless the message is one of ours."""
    is_ours = isinstance(error, StartupError | RequestError | StepTooLargeError)
    return one_line(error) if is_ours else f"{type(error).__name__}: {one_line(error)}"


def both_failed(gpu_cause: str, cpu_cause: str) -> str:
    return f"the GPU failed ({gpu_cause}), and so did the CPU fallback ({cpu_cause})"


class GpuFailover:
    """A runner around the GPU's. It never goes back: only a restart clears a CUDA fault."""

    def __init__(self, gpu: LoadedRunner, load_cpu: Callable[[Sizes], LoadedRunner] | None) -> None:
        self._gpu = gpu
        self._load_cpu = load_cpu
        self._cpu: LoadedRunner | None = None
        self._gpu_closed = False
        self._failures = 0
        self._problem: str | None = None

    def loaded(self) -> LoadedRunner:
        return replace(self._gpu, runner=self, successor=lambda: self._cpu, problem=self.problem)

    def problem(self) -> str | None:
        """Return why no step can run, if that is so."""
        if self._problem:
            return self._problem
        if self._load_cpu:
            # A dead rank is no outage then: the next step moves to the CPU.
            return None
        return self._gpu.problem()

    def execute(self, step: list[Slice]) -> Sequence[SliceResult]:
        if self._problem:
            raise UnavailableError(self._problem)
        if self._cpu:
            return self._execute_on_cpu(self._cpu, step)
        try:
            tokens = self._gpu.runner.execute(step)
        except Exception as error:
            if not self._is_gpu_fault(error, step):
                raise
            self._failures += 1
            if self._load_cpu is None and self._failures < FAILURES_TO_GIVE_UP:
                raise
            log.exception("A step failed on the GPU, which now gets no more work")
            cause = describe(error)
        else:
            self._failures = 0
            return tokens
        # Outside the handler, whose traceback holds the failed step's memory.
        raise self._give_up_gpu(cause)

    def release(self, context: SequenceContext) -> None:
        if self._cpu:
            self._cpu.runner.release(context)
        elif not self._gpu_closed:
            self._gpu.runner.release(context)

    def close(self) -> None:
        self._close_gpu()
        if self._cpu:
            self._cpu.runner.close()

    def _is_gpu_fault(self, error: Exception, step: list[Slice]) -> bool:
        if isinstance(error, StepTooLargeError):
            rows = sum(slice_.end - slice_.start for slice_ in step)
            can_shrink = rows > 1 and self._gpu.sizes.scheduler.enable_chunked_prefill
            return not can_shrink
        return isinstance(error, UnavailableError) or not isinstance(error, RequestError)

    def _give_up_gpu(self, cause: str) -> Exception:
        """Close the GPU, load any fallback, and return the error that tells the scheduler."""
        self._close_gpu()
        if self._load_cpu is None:
            self._problem = f"the GPU failed {self._failures} steps in a row: {cause}"
            return UnavailableError(self._problem)
        log.warning("Falling back to the CPU: %s", cause)
        try:
            self._cpu = replace(self._load_cpu(self._gpu.sizes), fallback_reason=cause)
        except Exception as error:
            self._problem = both_failed(cause, describe(error))
            log.error("Cannot serve: %s", self._problem)
            return UnavailableError(self._problem)
        return CacheLostError(self._cpu.sizes.scheduler)

    def _execute_on_cpu(self, cpu: LoadedRunner, step: list[Slice]) -> Sequence[SliceResult]:
        try:
            return cpu.runner.execute(step)
        except (RequestError, StepTooLargeError):
            raise
        except Exception as error:
            causes = both_failed(str(cpu.fallback_reason), describe(error))
            raise UnavailableError(causes) from error

    def _close_gpu(self) -> None:
        if not self._gpu_closed:
            self._gpu_closed = True
            # A broken device may fail even to free its memory.
            with contextlib.suppress(Exception):
                self._gpu.runner.close()
