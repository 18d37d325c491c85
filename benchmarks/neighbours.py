"""Measures how other work slows a stream: python -m benchmarks.neighbours MODEL"""

import itertools
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.models import random_ids
from tests.support.server import STORY, TEXT, Server

LONG_TEXT = {"json": {"type": "string", "minLength": 2000}}


def gaps_beside(server, **other_request):
    """Return the seconds between a stream's tokens for as long as the other request runs."""
    body = {"prompt": STORY, "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 0}
    with server.http.stream("POST", TEXT, json=body) as response, ThreadPoolExecutor(1) as pool:
        arrivals = (time.perf_counter() for line in response.iter_lines() if line)
        times = [next(arrivals)]
        other = pool.submit(server.post, TEXT, **other_request)
        times += itertools.takewhile(lambda _: not other.done(), arrivals)
        other.result()
    return [later - earlier for earlier, later in itertools.pairwise(times)]


if __name__ == "__main__":
    with Server(sys.argv[1], "--no-speculation") as server:
        gaps = gaps_beside(server, prompt=random_ids(4000), max_tokens=1)
        print(f"beside a 4,000-token prompt: longest pause {max(gaps):.2f} s")
        neighbours = [
            ("plain", {"ignore_eos": True}),
            ("masked", {"structured_outputs": LONG_TEXT}),
        ]
        for name, more in neighbours * 2:
            gaps = gaps_beside(server, prompt=STORY, max_tokens=200, **more)
            print(f"beside a {name} request: {1 / statistics.median(gaps):.0f} tokens/s")
