import subprocess
import sys
import threading

import pytest

from scheduler.cache.kinds import PAGED
from scheduler.config import SchedulerConfig
from scheduler.policy import Scheduler
from scheduler.sequence import Finish
from scheduler.thread import EngineStoppedError, EngineThread, QueueFullError
from tests.scheduler.fakes import PagedRunner, continuation, sequence


class GatedRunner(PagedRunner):
    """Runs one step for each permit, and fails any step that holds the token 9."""

    def __init__(self):
        super().__init__(4)
        self.permits, self.entered = threading.Semaphore(0), threading.Semaphore(0)

    def execute(self, step):
        self.entered.release()
        assert self.permits.acquire(timeout=30)
        if any(9 in piece.tokens for piece in step):
            raise RuntimeError("injected")
        return super().execute(step)


@pytest.fixture
def runner():
    return GatedRunner()


@pytest.fixture
def engine(runner):
    config = SchedulerConfig({PAGED: 64}, block_size=4, max_num_seqs=1, max_waiting=2)
    engine = EngineThread(Scheduler(config), runner)
    yield engine
    runner.permits.release(1000)
    engine.stop()


def finishes(*sequences):
    assert all(each.listener.done.wait(30) for each in sequences)
    return [reason for each in sequences for reason in each.listener.finishes]


def test_an_abort_frees_running_and_queued_sequences_within_a_step(engine, runner):
    running, queued = sequence([1] * 9, 100), sequence([2], 100)
    engine.submit([running, queued])
    assert runner.entered.acquire(timeout=30)
    engine.abort([running, queued])
    runner.permits.release()
    assert finishes(running, queued) == [Finish.ABORT] * 2
    stats = engine.stats()
    assert (stats.steps, stats.running, stats.waiting, stats.blocks_in_use) == (1, 0, 0, 0)


def test_a_failed_step_fails_only_its_own_sequences(engine, runner):
    doomed, spared = sequence([1] * 8 + [9], 4), sequence([1] * 9, 4)
    engine.submit([doomed, spared])
    runner.permits.release(100)
    assert finishes(doomed, spared) == [Finish.ERROR, Finish.LENGTH]
    assert spared.listener.tokens == continuation([1] * 9, 4)


def test_a_queue_has_room_for_all_of_a_request_or_refuses_it(engine, runner):
    engine.submit([sequence([1], 9)])
    assert runner.entered.acquire(timeout=30)
    engine.submit([sequence([1], 9)])
    with pytest.raises(QueueFullError, match="at most 2"):
        engine.check_room(2, "")
    assert engine.stats().waiting == 1


def test_one_client_cannot_fill_the_queue(engine, runner):
    engine.submit([sequence([1], 9)])
    assert runner.entered.acquire(timeout=30)
    engine.submit([sequence([1], 9, tenant="a")])
    with pytest.raises(QueueFullError, match="its share"):
        engine.check_room(1, "a")
    engine.check_room(1, "b")


def test_one_request_cannot_take_more_than_its_clients_share(engine):
    with pytest.raises(QueueFullError, match="its share"):
        engine.check_room(2, "a")
    engine.check_room(2, "")


def test_a_sequence_that_could_never_fit_is_refused(engine):
    with pytest.raises(ValueError, match="fit the KV cache"):
        engine.submit([sequence([1] * 200, 57)])


def test_a_stopped_engine_refuses_work(engine):
    engine.stop()
    with pytest.raises(EngineStoppedError):
        engine.submit([sequence([1], 1)])


def test_the_scheduler_needs_only_the_standard_library(pytestconfig):
    command = [sys.executable, "-S", "-c", "import scheduler.thread"]
    assert subprocess.run(command, cwd=pytestconfig.rootpath).returncode == 0
