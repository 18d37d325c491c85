"""Ten times the queue's limit. Run with -s to see the timings."""

import asyncio
import contextlib
import json
import resource
import statistics
import subprocess
import sys
import time
from subprocess import PIPE

import pytest
import uvloop

from tests.support import prober
from tests.support.server import TEXT, Server

pytestmark = pytest.mark.deploy

RUNNING, WAITING = 128, 512
FLOOD = 10 * WAITING
USUAL_OPEN_FILES = 1024


async def attempt(connection, number, start):
    """An admitted request is left open, and holds its place."""
    reader, writer = connection
    body = {"prompt": f"Call {number}", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    payload = json.dumps(body)
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}\r\n\r\n"
    writer.write((head + payload).encode())
    reply = (await reader.readuntil(b"\r\n\r\n")).decode()
    if (status := int(reply.split()[1])) == 429:
        assert "retry-after: " in reply
        assert b"the queue is full" in await reader.readuntil(b"}}")
    return status, time.perf_counter() - start


async def flood(port, seconds, pooled):
    async def connect():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        connections.callback(writer.close)
        return reader, writer

    async def client(number):
        await asyncio.sleep(seconds * number / FLOOD)
        start = time.perf_counter()
        return await attempt(pool.pop() if pool else await connect(), number, start)

    async with asyncio.timeout(120), contextlib.AsyncExitStack() as connections:
        pool = [await connect() for _ in range(FLOOD * pooled)]
        return await asyncio.gather(*map(client, range(FLOOD)))


def summary(seconds):
    cuts = [1e3 * cut for cut in statistics.quantiles(seconds, n=100, method="inclusive")]
    worst = 1e3 * max(seconds)
    return f"{len(seconds)} replies, p50 {cuts[49]:.0f}, p99 {cuts[98]:.0f}, max {worst:.0f} ms"


# The tiny model's tokens come so fast that they alone keep the event loop busy.
@pytest.fixture(scope="module", params=["smol", "tiny_chat"])
def flooded(request):
    model = request.getfixturevalue(request.param)
    before, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (USUAL_OPEN_FILES, most))
    server = Server(model, "--max-num-seqs", RUNNING, "--max-waiting", WAITING)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before, FLOOD + USUAL_OPEN_FILES), most))
    with server:
        yield server
    resource.setrlimit(resource.RLIMIT_NOFILE, (before, most))


@pytest.mark.parametrize(("seconds", "pooled"), [(10, False), (0, False), (0, True)])
def test_the_excess_gets_429_and_health_keeps_answering(flooded, seconds, pooled):
    expected = flooded.complete(max_tokens=8)
    # In a process of its own, so that the flood's client cannot delay it.
    command = [sys.executable, prober.__file__, str(flooded.port)]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as probe:
        probe.stdout.readline()
        replies = uvloop.run(flood(flooded.port, seconds, pooled))
        flooded.wait_until_idle()
        probes = [line.split() for line in probe.communicate(timeout=60)[0].splitlines()]
    refusals = [seconds for status, seconds in replies if status == 429]
    print(f"\n{FLOOD} requests over {seconds} s, on {'open' if pooled else 'new'} connections")
    print(f"429: {summary(refusals)}")
    print(f"/health: {summary([float(seconds) for _, seconds in probes])}")
    assert {status for status, _ in replies} == {200, 429}
    assert WAITING <= len(replies) - len(refusals) <= WAITING + RUNNING
    assert probe.returncode == 0
    assert {status for status, _ in probes} == {"200"}
    assert flooded.complete(max_tokens=8) == expected
