"""Ten times the queue's limit. Run with -s to see the timings."""

import asyncio
import json
import resource
import statistics
import subprocess
import sys
import time
from subprocess import PIPE

import pytest

from tests.support.server import TEXT, Server

pytestmark = pytest.mark.deploy

RUNNING, WAITING = 16, 512
# In a process of its own, so that the flood's client cannot delay it.
PROBE = """
import http.client, select, sys, time
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=60)
while not select.select([sys.stdin], [], [], 0.01)[0]:
    start = time.perf_counter()
    connection.request("GET", "/health")
    (response := connection.getresponse()).read()
    connection.close()  # A prober connects anew each time.
    print(response.status, time.perf_counter() - start, flush=True)
"""


async def attempt(port, number, delay, writers):
    """An admitted request is left open, and holds its place."""
    await asyncio.sleep(delay)
    body = {"prompt": f"Call {number}", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    payload = json.dumps(body)
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}\r\n\r\n"
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writers.append(writer)
    writer.write((head + payload).encode())
    reply = (await reader.readuntil(b"\r\n\r\n")).decode()
    if (status := int(reply.split()[1])) == 429:
        assert "retry-after: " in reply
        assert b"the queue is full" in await reader.readuntil(b"}}")
    return status, time.perf_counter() - start


async def flood(port, count, seconds):
    writers = []
    try:
        async with asyncio.timeout(120):
            attempts = (attempt(port, n, seconds * n / count, writers) for n in range(count))
            return await asyncio.gather(*attempts)
    finally:
        for writer in writers:
            writer.close()
        await asyncio.sleep(0)


def summary(seconds):
    cuts = [1e3 * cut for cut in statistics.quantiles(seconds, n=100, method="inclusive")]
    worst = 1e3 * max(seconds)
    return f"{len(seconds)} replies, p50 {cuts[49]:.0f}, p99 {cuts[98]:.0f}, max {worst:.0f} ms"


# The tiny model's tokens come so fast that they alone keep the event loop busy.
@pytest.fixture(scope="module", params=["smol", "tiny_chat"])
def small_batch(request):
    model = request.getfixturevalue(request.param)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 12 * WAITING), before[1]))
    with Server(model, "--max-num-seqs", RUNNING, "--max-waiting", WAITING) as server:
        yield server
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("spread", [0, 10])
def test_the_excess_gets_429_and_health_keeps_answering(small_batch, spread):
    expected = small_batch.complete(max_tokens=8)
    command = [sys.executable, "-c", PROBE, str(small_batch.port)]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as probe:
        probe.stdout.readline()
        replies = asyncio.run(flood(small_batch.port, 10 * WAITING, spread))
        probes = [line.split() for line in probe.communicate(timeout=60)[0].splitlines()]
    refusals = [seconds for status, seconds in replies if status == 429]
    print(f"\n{len(replies)} requests sent over {spread} s\n429: {summary(refusals)}")
    print(f"/health: {summary([float(seconds) for _, seconds in probes])}")
    assert {status for status, _ in replies} == {200, 429}
    assert WAITING <= len(replies) - len(refusals) <= WAITING + RUNNING
    assert probe.returncode == 0
    assert {status for status, _ in probes} == {"200"}
    small_batch.wait_until_idle()
    assert small_batch.complete(max_tokens=8) == expected
