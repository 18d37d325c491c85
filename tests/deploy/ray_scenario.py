"""A two-node Ray cluster's life. test_ray.py runs it in namespaces of its own."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import yaml

from tests.support.server import TEXT, Server, sse_data, wait_until

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent
SEEDED = {"prompt": "The tide", "max_tokens": 16, "seed": 3, "temperature": 0.9, "logprobs": 2}
ENDLESS = {"prompt": "a", "max_tokens": 32000, "ignore_eos": True, "stream": True}
BATCH = 8
# Ray would replace 127.0.0.1 with an outside address.
HEAD, WORKER = "127.0.0.2", "127.0.0.3"


def start_node(folder, address, *flags):
    flags += (f"--node-ip-address={address}",)
    sizes = "--num-cpus=1", "--object-store-memory=100000000"
    command = [BIN / "ray", "start", "--block", "--disable-usage-stats", *sizes, *flags]
    with (log := folder / f"node-{time.monotonic()}.log").open("w") as output:
        node = subprocess.Popen(command, stdout=output, stderr=output)
    wait_until(lambda: node.poll() is not None or "runtime started" in log.read_text(), 200)
    assert node.poll() is None, log.read_text()
    return node


def deploy(folder, config):
    document = yaml.safe_load((ROOT / "deploy/ray/serve.yaml").read_text())
    # Two proxies on one machine would want the same port.
    document["proxy_location"] = "HeadOnly"
    scaling = {"min_replicas": 1, "max_replicas": 2, "upscale_seconds": 0, "target_requests": 2}
    document["applications"][0]["args"] |= {"config": str(config), **scaling}
    (path := folder / "serve.yaml").write_text(yaml.safe_dump(document))
    command = [BIN / "serve", "run", "--non-blocking", f"--address={HEAD}:6379", path]
    subprocess.run(command, check=True, timeout=400)


class Endpoint:
    def __init__(self):
        self.http = httpx.Client(base_url="http://127.0.0.1:8000", timeout=120)

    def healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200

    def metrics(self, session):
        page = self.http.get("/metrics", headers={"X-Session-Id": session}).raise_for_status()
        pairs = (line.split() for line in page.text.splitlines() if not line.startswith("#"))
        return {name.partition("{")[0]: float(value) for name, *_, value in pairs}

    def running(self, session):
        return self.metrics(session)["vllm:num_requests_running"]

    def a_session_on_each_replica(self):
        names = (f"session-{number}" for number in range(16))
        return {self.metrics(name)["process_start_time_seconds"]: name for name in names}

    def seeded(self, session):
        response = self.http.post(TEXT, json=SEEDED, headers={"X-Session-Id": session})
        return response.raise_for_status().json()["choices"]

    @contextlib.contextmanager
    def endless(self, headers=None):
        with self.http.stream("POST", TEXT, json=ENDLESS, headers=headers) as response:
            lines = response.raise_for_status().iter_lines()
            assert json.loads(next(line for line in lines if line.startswith("data: "))[6:])
            yield lines


def check_batching_and_disconnects(endpoint):
    with contextlib.ExitStack() as streams:
        for _ in range(BATCH):
            streams.enter_context(endpoint.endless())
        assert endpoint.running("any") == BATCH
    wait_until(lambda: endpoint.running("any") == 0)
    assert "vllm:request_success_total" not in endpoint.metrics("any")


def check_scaling_up(endpoint):
    def two_replicas():
        with contextlib.ExitStack() as streams:
            for _ in range(BATCH):
                streams.enter_context(endpoint.endless())
            time.sleep(5)
            found = endpoint.a_session_on_each_replica()
        return len(found) == 2 and [found[started] for started in sorted(found)]

    return wait_until(two_replicas, 400)


def check_cancel_and_resume(endpoint, session):
    headers = {"X-Session-Id": session}
    with endpoint.endless(headers) as lines:
        assert endpoint.http.post(f"/v1/cancel/{session}", headers=headers).json()["cancelled"]
        rest = sse_data("\n".join(lines))
    assert rest[-1]["error"]["code"] == "cancelled"
    resumed = endpoint.http.get(f"/v1/streams/{session}?last_event_id=0", headers=headers)
    assert sse_data(resumed.text) == rest


def check_losing_a_node(endpoint, worker, sessions, expected):
    processes = [psutil.Process(worker.pid), *psutil.Process(worker.pid).children(recursive=True)]
    assert any("ServeReplica" in " ".join(process.cmdline()) for process in processes)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    killed = time.monotonic()
    for session in sessions * 10:
        assert endpoint.seeded(session) == expected
    print(f"20 of 20 requests answered in {time.monotonic() - killed:.1f} s after the kill")
    assert len(endpoint.a_session_on_each_replica()) == 1


def main(model, folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    config = folder / "tidemill.toml"
    config.write_text(f'[[backends]]\nmodel = "{model}"\nthreads = 1\nkv_cache_memory = "128MiB"')
    with Server("--config", config) as plain:
        expected = plain.post(TEXT, **SEEDED)["choices"]
    start_node(folder, HEAD, "--head", "--include-dashboard=false", f"--temp-dir={folder}")
    deploy(folder, config)
    endpoint = Endpoint()
    wait_until(endpoint.healthy, 400)
    check_batching_and_disconnects(endpoint)
    print("Batching and disconnects work", flush=True)
    worker = start_node(folder, WORKER, f"--address={HEAD}:6379")
    sessions = check_scaling_up(endpoint)
    print("A second replica started", flush=True)
    for session in sessions:
        assert endpoint.seeded(session) == expected
        check_cancel_and_resume(endpoint, session)
    check_losing_a_node(endpoint, worker, sessions, expected)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
