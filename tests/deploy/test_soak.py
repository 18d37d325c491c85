"""Sixty-four clients, well and badly behaved, for SOAK_SECONDS."""

import asyncio
import contextlib
import json
import os
import random
import socket
import statistics
import time
from collections import Counter

import httpx
import psutil
import pytest

from backends.chat.grammars.compiler import CACHED_GRAMMARS
from tests.support import hostile
from tests.support.server import CHAT, TEXT, Server, sse_data, wait_until

pytestmark = pytest.mark.soak

SECONDS = float(os.environ.get("SOAK_SECONDS", 600))
CLIENTS = 64
BODY_BYTES = 1 << 20
STALL_SECONDS = 2
CONFIG = f"""
[server]
session_keep_seconds = 5

[limits]
body_bytes = {BODY_BYTES}
body_seconds = 20
stall_seconds = {STALL_SECONDS}
"""
BAD_BODIES = (
    b"",
    b'{"prompt": "cut off',
    b"\xff\xfe\x00",
    b"[1]",
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "min_tokens": 999999}',
    b'{"prompt": "a", "n": 999}',
    b'{"prompt": ' + b"[" * 999 + b"]" * 999 + b"}",
)
COSTLY = [
    *((TEXT, each) for each in hostile.DEEP_GRAMMARS.values()),
    *((TEXT, each) for each in (hostile.SLOW_TO_COMPILE, hostile.SLOW_TO_FOLLOW)),
    (TEXT, hostile.MANY_CHOICES),
    ("/generate", hostile.MANY_SCORES),
]
WORDS = ("ferry", "river", "tide", "mill", "naïve", "水", "1897", "and", "the", "\n", "🌊")


def request_number(number):
    """A seeded request. One in four shares a long prefix with others."""
    rng = random.Random(number)
    words = rng.choices(WORDS, k=rng.randint(1, 120))
    prompt = " ".join([*WORDS * 8 * (number % 4 == 0), *words])
    body = {"prompt": prompt, "max_tokens": rng.randint(4, 40), "ignore_eos": True, "logprobs": 1}
    if number >= 1000:
        body |= {
            "ignore_eos": False,
            "structured_outputs": {"regex": f"[a-z ]{{{number % 25 + 1}}}"},
        }
    return body | {"seed": number, "temperature": rng.choice((0, 0.8))}


def answer_in(replies):
    choices = [reply["choices"][0] for reply in replies]
    scored = [choice["logprobs"] for choice in choices if choice["logprobs"]]
    logprobs = [value for each in scored for value in each["token_logprobs"]]
    return "".join(choice["text"] for choice in choices), logprobs, choices[-1]["finish_reason"]


class Client:
    def __init__(self, index, server, answers, outcomes):
        self.rng, self.server = random.Random(index), server
        self.answers, self.outcomes = answers, outcomes
        self.http = httpx.AsyncClient(base_url=server.url, timeout=300, verify=False)

    async def run(self, deadline):
        weights = {self.plain: 8, self.streamed: 8, self.resumed: 2, self.hung_up: 4, self.bad: 4}
        weights |= {self.oversized: 1, self.half_sent: 1, self.stalled: 0.5}
        weights |= {self.constrained: 2, self.costly: 1, self.long_list: 0.3, self.tokenized: 0.3}
        weights |= {self.huge_header: 0.5}
        async with self.http:
            while time.monotonic() < deadline:
                (act,) = self.rng.choices(list(weights), list(weights.values()))
                self.outcomes[await act() or act.__name__] += 1

    def next_request(self):
        return request_number(self.rng.randrange(1000))

    def note(self, body, replies):
        answer = answer_in(replies)
        assert self.answers.setdefault(body["seed"], answer) == answer

    async def plain(self):
        body = self.next_request()
        self.note(body, [(await self.http.post(TEXT, json=body)).raise_for_status().json()])

    async def streamed(self):
        body = self.next_request()
        response = await self.http.post(TEXT, json=body | {"stream": True})
        self.note(body, sse_data(response.raise_for_status().text))

    async def first_event(self, path, body):
        async with (
            self.http.stream("POST", path, json=body | {"stream": True}) as response,
            contextlib.aclosing(response.raise_for_status().aiter_lines()) as lines,
        ):
            async for line in lines:
                if line.startswith("data: "):
                    return line
        raise AssertionError("the stream had no event")

    async def resumed(self):
        body, name = self.next_request(), f"s{self.rng.getrandbits(64)}"
        first = await self.first_event(TEXT, body | {"session_id": name})
        rest = await self.http.get(f"/v1/streams/{name}", headers={"Last-Event-ID": "0"})
        if rest.status_code == 404:
            return "expired"
        self.note(body, sse_data(f"{first}\n{rest.raise_for_status().text}"))

    async def hung_up(self):
        messages = [{"role": "user", "content": f"Call {self.rng.random()}"}]
        body = {"messages": messages, "max_tokens": 1500, "ignore_eos": True}
        if self.rng.random() < 0.5:
            await self.first_event(CHAT, body)
        else:
            async with self.raw(CHAT, json.dumps(body).encode()):
                await asyncio.sleep(self.rng.random())

    async def bad(self):
        response = await self.http.post(TEXT, content=self.rng.choice(BAD_BODIES))
        assert response.status_code == 400, response.text
        assert response.json()["error"]["message"]

    async def constrained(self):
        body = request_number(1000 + self.rng.randrange(100))
        self.note(body, [(await self.http.post(TEXT, json=body)).raise_for_status().json()])

    async def costly(self):
        """Each would crash, freeze or starve a server without guards. The client leaves early."""
        path, body = self.rng.choice(COSTLY)
        async with self.raw(path, json.dumps(body).encode()):
            await asyncio.sleep(3 * self.rng.random())

    async def long_list(self):
        path, body = self.rng.choice(hostile.LONG_LISTS)
        response = await self.http.post(path, content=json.dumps(body, separators=(",", ":")))
        assert response.status_code == 400, response.text

    async def tokenized(self):
        response = await self.http.post("/tokenize", json={"prompt": "1" * 50_000})
        assert response.json()["count"] == 50_000

    async def huge_header(self):
        response = await self.http.get("/v1/models", headers={"x-note": "a" * 100_000})
        assert response.status_code == 431

    async def oversized(self):
        # The body is left unsent: a reset for unread data could overtake the reply.
        async with self.raw(TEXT, b"", length=BODY_BYTES + 1) as receive:
            assert (await receive()).startswith(b"HTTP/1.1 413")
        response = await self.http.post(TEXT, json={"prompt": "tide " * 20_000})
        assert response.json()["error"]["code"] == "context_length_exceeded"

    async def half_sent(self):
        async with self.raw(TEXT, b" " * (BODY_BYTES // 2), length=BODY_BYTES):
            await asyncio.sleep(self.rng.random())

    async def stalled(self):
        body = self.next_request() | {"max_tokens": 1200, "logprobs": 20, "stream": True}
        async with self.raw(TEXT, json.dumps(body).encode()) as receive:
            received = await receive()
            assert received.startswith(b"HTTP/1.1 200")
            while b"data: " not in received:
                received += await receive()
            await asyncio.sleep(10 * STALL_SECONDS)
            with contextlib.suppress(ConnectionError):
                while b"[DONE]" not in received[-99:] and (more := await receive()):
                    received += more
        return "stalled" if b"[DONE]" in received else "stalled and dropped"

    @contextlib.asynccontextmanager
    async def raw(self, path, payload, length=None):
        loop, length = asyncio.get_running_loop(), length or len(payload)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        with socket.socket() as connection:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            await loop.sock_connect(connection, ("127.0.0.1", self.server.port))
            await loop.sock_sendall(connection, head.encode() + payload)
            yield lambda: asyncio.wait_for(loop.sock_recv(connection, 1 << 16), 300)


async def memory_once_warm(server, deadline, outcomes):
    process, samples = psutil.Process(server.process.pid), []
    # One request with many choices fills the cache in a second. The buffers and the heap that
    # the other costly ones need are part of a warm server too, so each must have come some times.
    while time.monotonic() < deadline:
        await asyncio.sleep(1)
        if outcomes["costly"] < 5 * len(COSTLY):
            continue
        if samples or await asyncio.to_thread(server.metric, "vllm:num_preemptions_total"):
            samples.append(process.memory_info().rss / 2**20)
    return samples


async def soak(server, answers, outcomes):
    clients = [Client(index, server, answers, outcomes) for index in range(CLIENTS)]
    deadline = time.monotonic() + SECONDS
    async with asyncio.timeout(SECONDS + 300), asyncio.TaskGroup() as group:
        for client in clients:
            group.create_task(client.run(deadline))
        return await memory_once_warm(server, deadline, outcomes)


def test_soak(tiny_chat, tmp_path):
    (config := tmp_path / "soak.toml").write_text(CONFIG)
    flags = "--config", config, "--kv-cache-memory", "1MiB", "--max-model-len", 2048
    answers, outcomes = {}, Counter()
    with Server(tiny_chat, *flags) as server:
        process = psutil.Process(server.process.pid)
        descriptors, errors_while_loading = process.num_fds(), server.server_errors()
        memory = asyncio.run(soak(server, answers, outcomes))
        assert len(memory) > SECONDS / 4, "the server did not warm up early"
        # The highest stretch, not the last: the kernel may drop file pages and so hide growth.
        stretches = [statistics.median(memory[at : at + 15]) for at in range(0, len(memory), 15)]
        early, high = stretches[0], max(stretches)
        print(f"\n{outcomes.total()} actions in {SECONDS:g} s: {dict(outcomes)}")
        print(f"{server.metric('vllm:num_preemptions_total'):g} preemptions")
        print(f"MiB: {early:.1f} at first, {high:.1f} at most ({high / early - 1:+.2%})")
        print("Every 30 s:", *(f"{each:.0f}" for each in memory[::30]))

        server.wait_until_idle()
        gauges = "tidemill_kv_blocks_in_use", "tidemill_streams", "tidemill_stream_bytes"
        gauges += ("tidemill_request_memory_bytes",)
        wait_until(lambda: not any(map(server.metric, gauges)))
        # What stays is the zygote of grammar processes, and those that are cached.
        wait_until(lambda: len(process.children(recursive=True)) <= 1 + CACHED_GRAMMARS)
        kept = len(process.children(recursive=True))
        wait_until(lambda: process.num_fds() <= descriptors + 2 + kept)
        assert server.server_errors() == errors_while_loading
        assert server.metric("tidemill_failed_steps_total") == 0
        assert "Traceback" not in server.log
        for number, answer in answers.items():
            assert answer_in([server.post(TEXT, **request_number(number))]) == answer
        print(f"{len(answers)} distinct answers equal those of the idle server")
    assert high < 1.05 * early
    assert all(outcomes[name] for name in ("plain", "resumed", "hung_up", "stalled and dropped"))
    assert all(outcomes[name] for name in ("constrained", "costly", "long_list", "huge_header"))
