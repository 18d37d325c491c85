"""nginx, two routers and two replicas, from the shipped files."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import STORY, TEXT, Server, sse_data, wait_until
from tests.support.stack import DEPLOY, copy_with, nginx

pytestmark = pytest.mark.deploy

LONG = {"prompt": STORY, "max_tokens": 1500, "ignore_eos": True, "stream": True}


def test_no_reply_is_lost_to_a_kill_or_to_a_rolling_upgrade(tiny_chat, tmp_path):
    def replica(port=None):
        flags = "--served-model-name", "smol", "--api-key", "inner", "--open-metrics"
        flags += "--drain-seconds", 0, "--threads", 1, "--kv-cache-memory", "64MiB"
        return stack.enter_context(Server(tiny_chat, *flags, port=port))

    def text(seed):
        events = sse_data(proxy.post(TEXT, json=LONG | {"seed": seed}).text)
        return "".join(each["choices"][0]["text"] for each in events)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        replicas, config = [replica(), replica()], tmp_path / "router.toml"
        ports = {f":{8001 + n}": f":{each.port}" for n, each in enumerate(replicas)}
        copy_with(DEPLOY / "examples/router.toml", config, ports)
        starting = (Server("--config", config, env={"REPLICA_KEY": "inner"}) for _ in range(2))
        routers = list(map(stack.enter_context, starting))
        proxy = stack.enter_context(nginx(tmp_path, [each.port for each in routers], "routers"))
        expected = list(pool.map(text, range(8)))
        for end in ("kill", "terminate"):
            replies = pool.map(text, range(8))
            wait_until(lambda: sum(r.metric("vllm:num_requests_running") for r in replicas) == 8)
            victim = max(replicas, key=lambda each: each.metric("vllm:num_requests_running"))
            getattr(victim.process, end)()
            assert list(replies) == expected
            victim.process.wait(30)
            replicas[replicas.index(victim)] = replica(victim.port)
            wait_until(lambda: all(each.metric("tidemill_backend_ready") == 2 for each in routers))
        counts = [
            each.metric("tidemill_continuations_total", outcome="continued") for each in routers
        ]
        assert sum(counts) >= 2
