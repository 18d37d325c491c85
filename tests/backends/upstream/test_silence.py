"""A replica freezes: its connections stay open, and nothing comes."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.plugin import install_parrot
from tests.support.server import STORY, TEXT, Server, sse_data, wait_until

UPSTREAM = """
[[backends]]
kind = "upstream"
name = "{name}"
served_model_name = "{served}"
url = "{url}"
health_seconds = 0.1
connect_seconds = 1
"""


def router(folder, **replicas):
    tables = (
        UPSTREAM.format(name=f"{served}-{number}", served=served, url=each.url)
        for served, servers in replicas.items()
        for number, each in enumerate(servers)
    )
    (folder / "router.toml").write_text("".join(tables))
    return Server("--config", folder / "router.toml")


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_only_a_frozen_replica_is_given_up(tmp_path):
    # Each word takes longer than the probes that tell a frozen replica.
    (tmp_path / "c.toml").write_text('[[backends]]\nkind = "parrot"\nmodel = "m"\npause = 3')
    with (
        Server("--config", tmp_path / "c.toml", env=install_parrot(tmp_path)) as replica,
        router(tmp_path, m=[replica]) as front,
        ThreadPoolExecutor(2) as pool,
    ):
        assert front.complete("slow")["text"] == "slow "
        whole = pool.submit(front.send, TEXT, prompt="a " * 20)
        streamed = pool.submit(front.stream, TEXT, prompt="a " * 20)
        wait_until(lambda: replica.metric("vllm:num_requests_running") == 2)
        wait_until(lambda: front.metric("vllm:time_to_first_token_seconds_count") == 3)
        with frozen(replica):
            assert whole.result(60).status_code == 502
            assert "has stopped answering" in streamed.result(60)[-1]["error"]["message"]


@pytest.mark.slow
def test_a_reply_leaves_a_frozen_replica_for_its_twin(tiny_chat, tmp_path):
    body = {"prompt": STORY, "max_tokens": 5000, "ignore_eos": True, "seed": 4}
    flags = tiny_chat, "--kv-cache-memory", "64MiB", "--threads", 1
    with (
        Server(*flags) as left,
        Server(*flags) as right,
        router(tmp_path, m=[left, right]) as front,
        front.http.stream("POST", TEXT, json=body | {"stream": True}, timeout=60) as reply,
    ):
        pieces = reply.iter_text()
        first = next(pieces)
        with frozen(left if reply.headers["x-tidemill-backend"] == "m-0" else right):
            events = sse_data(first + "".join(pieces))
        assert front.metric("tidemill_continuations_total", outcome="continued") == 1
        text = "".join(each["choices"][0]["text"] for each in events)
        assert text == left.post(TEXT, **body)["choices"][0]["text"]
