"""Measures the scheduler's time for each generated token, as the queue grows. No model runs."""

import random
import time

from scheduler.cache.kinds import PAGED
from scheduler.config import SchedulerConfig
from scheduler.policy import Scheduler
from scheduler.sequence import Sequence
from scheduler.step import Token

RUNNING = 16
STEPS = 4000


class Silent:
    """A sequence's listener that does nothing."""

    def on_admitted(self, cached_tokens): ...

    def on_token(self, token):
        return False

    def on_finish(self, reason, error): ...


def microseconds_a_token(queued):
    scheduler = Scheduler(SchedulerConfig({PAGED: 2048}, max_num_seqs=RUNNING))
    seconds = 0.0
    for _ in range(STEPS):
        while len(scheduler.waiting) < queued:
            scheduler.add(Sequence(random.choices(range(30000), k=128), 128, Silent()))
        started = time.perf_counter()
        step = scheduler.schedule()
        scheduler.commit([[Token(1)] * (slice_.logits_end - slice_.logits_from) for slice_ in step])
        seconds += time.perf_counter() - started
    return 1e6 * seconds / scheduler.stats.generation_tokens


if __name__ == "__main__":
    for queued in (16, 64, 256, 512):
        best = min(microseconds_a_token(queued) for _ in range(3))
        print(f"{queued:4} queued: {best:.2f} µs a token")
