"""Measures what a cache on disk spares and costs: python -m benchmarks.disk_cache MODEL [FLAGS]"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.models import random_ids
from tests.support.server import Server

PAIRS = 7
CLIENTS = 4


def first_token(arguments):
    """Start a server. Return its reply to a long prompt, and the seconds for that."""
    prompt = random_ids(4000)
    with Server(*arguments) as server:
        started = time.perf_counter()
        reply = server.complete(prompt, max_tokens=1, logprobs=5)
        return reply, time.perf_counter() - started


def seconds_to_generate(server, seed):
    def client(number):
        # Twice, so that the first reply is written to disk while the second runs.
        for turn in range(2):
            prompt = random_ids(256, f"{seed}/{number}/{turn}")
            server.complete(prompt, max_tokens=64, ignore_eos=True)

    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return time.perf_counter() - started


def main(folder):
    plain = [*sys.argv[1:], "--kv-cache-memory", "2GiB", "--no-speculation"]
    with_disk = [*plain, "--kv-cache-dir", folder]

    computed, cold = first_token(with_disk)
    restored, warm = first_token(with_disk)
    assert computed == restored, "the cache changed the reply"
    print(f"first token: {cold:.2f} s cold, {warm:.2f} s after a restart: {cold / warm:.0f} times")

    ratios = []
    with Server(*plain) as without, Server(*with_disk) as writing:
        for seed in range(PAIRS):
            ratios.append(seconds_to_generate(writing, seed) / seconds_to_generate(without, seed))
    median = statistics.median(ratios)
    print(f"writing takes {median:.3f} times as long ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
