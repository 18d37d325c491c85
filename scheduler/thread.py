"""The worker thread that drives one scheduler and one runner."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace

from scheduler.policy import Scheduler
from scheduler.sequence import Finish, Sequence
from scheduler.stats import Stats
from scheduler.step import CacheLostError, Runner, StepTooLargeError

log = logging.getLogger("tidemill.engine")

# Most of what sequences await is there within this time, and is worth waiting for.
_GRACE_SECONDS = 0.003


class QueueFullError(Exception):
    pass


class EngineStoppedError(Exception):
    pass


class EngineThread:
    """Other threads only leave mail; the scheduler is touched by this thread alone."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, after_step: Callable[[], None] = lambda: None
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._after_step = after_step
        self._mail = threading.Condition(threading.Lock())
        self._arrivals: list[Sequence] = []
        self._aborts: list[Sequence] = []
        self._errands: list[tuple[Callable[[], bool], Future[bool]]] = []
        self._stopping = False
        # Set when the last step was empty, until something happens that could change that.
        self._dozing = False
        self._news = False
        self._commit_seconds = 0.0
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="tidemill-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return not self._stopping

    def stats(self) -> Stats:
        scheduler = self._scheduler
        config, cache = scheduler.config, scheduler.cache
        return replace(
            scheduler.stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._arrivals),
            blocks=config.blocks,
            blocks_in_use=cache.whole.pool.in_use,
            window_blocks=config.window_blocks,
            window_blocks_in_use=cache.window.pool.in_use if cache.window else 0,
            states=config.states,
            states_in_use=cache.states.pool.in_use if cache.states else 0,
            snapshots=cache.states.pool.cached if cache.states else 0,
        )

    def stalled_seconds(self) -> float:
        """How long work has waited without a step finishing."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def check_room(self, count: int, tenant: str, coming: Mapping[str, int] | None = None) -> None:
        """Raise unless `count` more sequences fit, beside those `coming` from each tenant."""
        if self._stopping:
            raise EngineStoppedError("the engine has stopped")
        limit = self._scheduler.config.max_waiting
        waiting, unqueued = self._scheduler.waiting, Counter(coming)
        unqueued.update(sequence.tenant for sequence in list(self._arrivals))
        if count > (free := limit - len(waiting) - unqueued.total()):
            raise QueueFullError(f"the queue is full: at most {limit} sequences may wait")
        # No tenant holds more than is free, so there is always room for another one.
        if tenant and waiting.count_of(tenant) + unqueued[tenant] >= free:
            raise QueueFullError(f"this key has its share of the queue of {limit} sequences")

    def submit(self, sequences: list[Sequence], *, has_place: bool = False) -> None:
        """Queue all of the sequences or none. With `has_place`, they follow as many of their
        request's that have ended, and a full queue does not refuse them."""
        capacity = self._scheduler.config.blocks * self._scheduler.config.block_size
        for sequence in sequences:
            length = sequence.prompt_length + sequence.max_tokens
            if not sequence.prompt_length or length > capacity:
                raise ValueError("a sequence must have a prompt and fit the KV cache alone")
        with self._mail:
            if self._stopping or not has_place:
                self.check_room(len(sequences), sequences[0].tenant)
            self._arrivals += sequences
            self._wake()

    def abort(self, sequences: Iterable[Sequence]) -> None:
        if unfinished := [sequence for sequence in sequences if not sequence.finished]:
            with self._mail:
                self._aborts += unfinished
                self._wake()

    def between_steps(self, errand: Callable[[], bool]) -> Future[bool]:
        """Have this thread do something short. If it stops first, the result is False."""
        result: Future[bool] = Future()
        with self._mail:
            if self._stopping:
                result.set_result(False)
            else:
                self._errands.append((errand, result))
                self._wake()
        return result

    def stop(self, seconds: float | None = None) -> bool:
        """Fail whatever is still open. Return whether the thread ended in time."""
        with self._mail:
            self._stopping = True
            self._wake()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while self._collect_mail():
                self._busy_since = time.monotonic()
                self._step()
                self._after_step()
                self._await_briefly()
                self._busy_since = None
        except Exception:
            log.exception("The engine thread failed")
        with self._mail:
            self._stopping = True
        scheduler = self._scheduler
        for sequence in [*scheduler.running, *scheduler.waiting, *self._arrivals]:
            scheduler.finish(sequence, Finish.ERROR, EngineStoppedError("the engine has stopped"))
        self._arrivals.clear()
        scheduler.cache.hand_over()
        for _, result in self._errands:
            result.set_result(False)
        self._after_step()

    def _collect_mail(self) -> bool:
        scheduler = self._scheduler
        with self._mail:
            if self._dozing or not (scheduler.running or scheduler.waiting):
                self._mail.wait_for(lambda: self._news)
            self._news = False
            for sequence in self._arrivals:
                scheduler.add(sequence)
            self._arrivals.clear()
            aborts, self._aborts = self._aborts, []
        for sequence in aborts:
            scheduler.finish(sequence, Finish.ABORT)
        while self._errands:
            errand, result = self._errands[0]
            result.set_result(errand())
            del self._errands[0]
        return not self._stopping

    def _step(self) -> None:
        step = self._scheduler.schedule()
        self._dozing = not step
        if not step:
            return
        started = time.perf_counter()
        try:
            results = self._runner.execute(step)
        except StepTooLargeError as error:
            self._scheduler.retry_smaller(error)
        except CacheLostError as error:
            self._scheduler.restart(error.config)
        except Exception as error:
            log.exception("A step failed; its %d sequences end with an error", len(step))
            self._scheduler.fail(error)
        else:
            executed = time.perf_counter()
            # Turning scores into objects can take longer than computing them.
            self._scheduler.pace(executed - started + self._commit_seconds)
            self._scheduler.commit(results)
            self._commit_seconds = time.perf_counter() - executed

    def _await_briefly(self) -> None:
        if futures := self._scheduler.awaited():
            for future in futures if self._dozing else wait(futures, _GRACE_SECONDS).not_done:
                future.add_done_callback(self._on_awaited)

    def _on_awaited(self, _: object) -> None:
        with self._mail:
            self._wake()

    def _wake(self) -> None:
        self._news = True
        self._mail.notify()
