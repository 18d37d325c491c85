"""Real sockets on uvloop. The clients act between turns of the loop, so no order is by chance."""

import asyncio
import contextlib
import itertools
import socket

import pytest
import uvloop

from gateway.server.turnstile import PASSES_PER_ITERATION, Turnstile

pytestmark = pytest.mark.in_process

CROWD = 100


@pytest.fixture
def scene():
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        scene = Scene(runner)
        runner.run(scene.listen())
        yield scene
        runner.run(scene.close())


class Scene:
    """Records what the protocol behind the turnstile is told."""

    def __init__(self, runner):
        self.runner, self.seen, self.clients, self.transports = runner, [], [], []

    async def listen(self):
        scene = self

        class Recorder(asyncio.Protocol):
            def connection_made(self, transport):
                scene.transports.append(transport)

            def data_received(self, data):
                scene.seen.append(data)

            def connection_lost(self, error):
                scene.seen.append("left")

        self.turnstile, loop = Turnstile(), asyncio.get_running_loop()
        self.server = await loop.create_server(
            self.turnstile.before(Recorder), "127.0.0.1", 0, backlog=2 * CROWD
        )

    def connect(self, count):
        address = self.server.sockets[0].getsockname()
        self.clients += [socket.create_connection(address) for _ in range(count)]
        self.run_until(lambda: len(self.transports) == len(self.clients))
        return self.clients[-count:]

    def run_until(self, condition):
        """Return how much had been seen after each turn."""

        async def turns():
            counts = [len(self.seen)]
            async with asyncio.timeout(60):
                while not condition():
                    await asyncio.sleep(0)
                    counts.append(len(self.seen))
            return counts

        return self.runner.run(turns())

    async def close(self):
        for each in (*self.clients, *self.transports, self.server):
            each.close()
        await self.server.wait_closed()


def largest_step(counts):
    return max(later - earlier for earlier, later in itertools.pairwise(counts))


def test_a_burst_goes_in_a_few_at_a_time_and_in_order(scene):
    requests = [b"POST /%d" % number for number in range(CROWD)]
    for client, request in zip(scene.connect(CROWD), requests, strict=True):
        client.sendall(request)
    counts = scene.run_until(lambda: len(scene.seen) == CROWD)
    assert scene.seen == requests
    assert largest_step(counts) <= 2 * PASSES_PER_ITERATION


@pytest.mark.parametrize("probe", [b"GET /health HTTP/1.1", b"HEAD /health/live HTTP/1.1"])
def test_a_probe_does_not_wait_in_line(scene, probe):
    *crowd, prober = scene.connect(CROWD)
    for client in crowd:
        client.sendall(b"POST /")
    prober.sendall(probe)
    scene.run_until(lambda: len(scene.seen) == CROWD)
    assert scene.seen.index(probe) <= 2 * PASSES_PER_ITERATION
    assert scene.seen.count(probe) == 1


def test_a_crowd_leaves_a_few_at_a_time(scene):
    for client in scene.connect(CROWD):
        client.close()
    assert (
        largest_step(scene.run_until(lambda: len(scene.seen) == CROWD)) <= 2 * PASSES_PER_ITERATION
    )


def test_no_work_is_done_for_a_client_that_left_the_line(scene):
    *crowd, last = scene.connect(CROWD)
    for client in crowd:
        client.sendall(b"POST /")
    last.sendall(b"POST /unwanted")
    last.close()
    scene.run_until(lambda: "left" in scene.seen)
    scene.runner.run(scene.turnstile.emptied())
    assert sorted(scene.seen, key=str) == [b"POST /"] * len(crowd) + ["left"]


def test_a_large_body_waits_in_the_socket_and_arrives_whole(scene):
    *crowd, sender = scene.connect(CROWD)
    for client in crowd:
        client.sendall(b"!")
    body, sent = bytes(range(65, 91)) * 300_000, 0
    sender.setblocking(False)

    def send_more():
        nonlocal sent
        with contextlib.suppress(BlockingIOError):
            sent += sender.send(memoryview(body)[sent:])
        return sum(map(len, scene.seen)) == len(crowd) + len(body)

    scene.run_until(send_more)
    assert b"".join(scene.seen).replace(b"!", b"") == body
    assert max(map(len, scene.seen)) < 1 << 20
