"""The worker thread that drives one scheduler and one runner."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from scheduler.policy import Scheduler
from scheduler.sequence import Finish, Sequence
from scheduler.shares import share_of
from scheduler.speculation import MASKS_SHARE
from scheduler.stats import Stats
from scheduler.step import CacheLostError, Runner, StepTooLargeError

log = logging.getLogger("tidemill.engine")

# Most of what sequences await is there within this time, and is worth waiting for.
_GRACE_SECONDS = 0.003


class QueueFullError(Exception):
    pass


class EngineStoppedError(Exception):
    pass


def _do_nothing() -> None:
    pass


class EngineThread:
    """Runs step after step. Other threads only leave it messages, and never touch the scheduler."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, after_step: Callable[[], None] = _do_nothing
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._after_step = after_step

        # This guards the messages from other threads, which follow. It is reentrant, since the
        # garbage collector may close a stream, and so abort, on a thread that holds it.
        self._inbox = threading.Condition(threading.RLock())
        self._arrivals: list[Sequence] = []
        self._aborts: list[Sequence] = []
        self._tasks: list[tuple[Callable[[], bool], Future[bool]]] = []
        self._stopping = False
        self._was_woken = False

        # Whether the last step was empty, as when every sequence awaits something.
        self._is_idle = False
        self._commit_seconds = 0.0
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="tidemill-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return not self._stopping

    def stats(self) -> Stats:
        scheduler = self._scheduler
        stats = replace(
            scheduler.stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._arrivals),
        )
        for manager in scheduler.cache.managers:
            manager.report(stats)
        return stats

    def stalled_seconds(self) -> float:
        """Return how long the step under way has taken so far."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def check_room(self, count: int, tenant: str, coming: Mapping[str, int] | None = None) -> None:
        """Raise unless the queue has room for `count` more sequences of this client.

        `coming` counts, by client, the sequences that have passed this check and are not yet
        submitted. Without a `tenant`, the queue is not shared between clients.
        """
        if self._stopping:
            raise EngineStoppedError("the engine has stopped")
        limit = self._scheduler.config.max_waiting
        waiting = self._scheduler.waiting
        unqueued = Counter(coming)
        unqueued.update(sequence.share_id for sequence in list(self._arrivals))
        total = len(waiting) + unqueued.total()
        if total + count > limit:
            raise QueueFullError(f"the queue is full: at most {limit} sequences may wait")
        held = waiting.count_of(tenant) + unqueued[tenant]
        if held + count > share_of(limit, total - held, is_shared=bool(tenant)):
            raise QueueFullError(f"this key has its share of the queue of {limit} sequences")

    def submit(self, sequences: list[Sequence]) -> None:
        """Queue all of the sequences or none. Only `check_room` refuses for a full queue."""
        config = self._scheduler.config
        for sequence in sequences:
            length = sequence.prompt_length + sequence.max_tokens
            if not sequence.prompt_length or length > config.blocks * config.block_size:
                raise ValueError("a sequence must have a prompt and fit the KV cache alone")
        with self._inbox:
            if self._stopping:
                raise EngineStoppedError("the engine has stopped")
            self._arrivals += sequences
            self._wake()

    def abort(self, sequences: Iterable[Sequence]) -> None:
        unfinished = [sequence for sequence in sequences if not sequence.finished]
        if unfinished:
            with self._inbox:
                self._aborts += unfinished
                self._wake()

    def between_steps(self, task: Callable[[], bool]) -> Future[bool]:
        """Have this thread do something short. If it stops first, the result is False."""
        result: Future[bool] = Future()
        with self._inbox:
            if self._stopping:
                result.set_result(False)
            else:
                self._tasks.append((task, result))
                self._wake()
        return result

    def stop(self, seconds: float | None = None) -> bool:
        """Fail whatever is still open. Return whether the thread ended in time."""
        with self._inbox:
            self._stopping = True
            self._wake()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while True:
                self._read_inbox()
                if self._stopping:
                    break
                self._busy_since = time.monotonic()
                self._step()
                self._after_step()
                self._scheduler.look_ahead()
                self._await_briefly()
                self._busy_since = None
        except Exception:
            log.exception("The engine thread failed")
        self._fail_all()

    def _read_inbox(self) -> None:
        """Act on the messages from other threads. With nothing to compute, wait for one."""
        scheduler = self._scheduler
        with self._inbox:
            has_sequences = scheduler.running or scheduler.waiting
            if self._is_idle or not has_sequences:
                self._inbox.wait_for(lambda: self._was_woken)
            self._was_woken = False
            for sequence in self._arrivals:
                scheduler.add(sequence)
            self._arrivals.clear()
            aborts = self._aborts
            self._aborts = []
        for sequence in aborts:
            scheduler.finish(sequence, Finish.ABORT)
        while self._tasks:
            task, result = self._tasks[0]
            result.set_result(task())
            # Only now, so that `_fail_all` answers a task that raised.
            del self._tasks[0]

    def _step(self) -> None:
        step = self._scheduler.schedule()
        self._is_idle = not step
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
        """Give what sequences newly await a moment to finish. The rest wakes this thread later."""
        futures: Iterable[Future[Any]] = self._scheduler.awaiting.take_new_futures()
        if futures and not self._is_idle:
            for_drafts = MASKS_SHARE * self._scheduler.step_seconds
            futures = wait(futures, _GRACE_SECONDS + for_drafts).not_done
        for future in futures:
            future.add_done_callback(self._on_awaited)

    def _fail_all(self) -> None:
        with self._inbox:
            self._stopping = True
        scheduler = self._scheduler
        for sequence in [*scheduler.running, *scheduler.waiting, *self._arrivals]:
            scheduler.finish(sequence, Finish.ERROR, EngineStoppedError("the engine has stopped"))
        self._arrivals.clear()
        scheduler.cache.announce_computed()
        for _, result in self._tasks:
            result.set_result(False)
        self._after_step()

    def _on_awaited(self, _: object) -> None:
        with self._inbox:
            self._wake()

    def _wake(self) -> None:
        self._was_woken = True
        self._inbox.notify()
