"""What a cache on disk spares and costs: python -m benchmarks.disk_cache MODEL [FLAGS]"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.models import random_ids
from tests.support.server import Server

PAIRS, CLIENTS = 7, 4


def timed(work, *arguments, **fields):
    started = time.perf_counter()
    return work(*arguments, **fields), time.perf_counter() - started


def first_token(*arguments):
    with Server(*arguments) as server:
        return timed(server.complete, random_ids(4000), max_tokens=1, logprobs=5)


def generate(server, seed):
    """Each client asks twice, so that the first reply is written while the second runs."""

    def client(number):
        for turn in range(2):
            prompt = random_ids(256, f"{seed}/{number}/{turn}")
            server.complete(prompt, max_tokens=64, ignore_eos=True)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        plain = *sys.argv[1:], "--kv-cache-memory", "2GiB", "--no-speculation"
        stored = *plain, "--kv-cache-dir", folder
        (computed, cold), (read, warm) = first_token(*stored), first_token(*stored)
        assert computed == read, "the cache changed the reply"
        print(
            f"first token: {cold:.2f} s cold, {warm:.2f} s after a restart: {cold / warm:.0f} times"
        )
        with Server(*plain) as without, Server(*stored) as writing:
            times = [[timed(generate, s, n)[1] for s in (writing, without)] for n in range(PAIRS)]
        ratios = sorted(slow / fast for slow, fast in times)
        print(f"writing takes {statistics.median(ratios):.3f} times as long", end=" ")
        print(f"({ratios[0]:.2f} to {ratios[-1]:.2f})")
