"""Times SmolVLM's first token about one tile, and a stream beside it: python -m benchmarks.pictures

It only talks to a server over HTTP, so `--tree` can name a checkout of another commit.
"""

import argparse
import base64
import contextlib
import io
import os
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHAT = "/v1/chat/completions"


@contextlib.contextmanager
def serving(tree, threads):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = "from gateway.cli.main import main; main()"
    options = ["--port", str(port), "--threads", str(threads), "--no-speculation"]
    server = subprocess.Popen(
        [sys.executable, "-c", program, "serve", MODEL, *options],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": str(tree)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client:
            while not is_healthy(client):
                if server.poll() is not None:
                    sys.exit(f"the server in {tree} ended with the status {server.returncode}")
                time.sleep(0.5)
            yield client
    finally:
        server.terminate()
        server.wait()


def is_healthy(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def first_token_seconds(client, seed):
    """Ask about a picture of noise, which no cache has seen."""
    noise = np.random.default_rng(seed).integers(0, 256, (480, 640, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "text", "text": "What is this?"},
    ]
    body = {"model": MODEL, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    start = time.perf_counter()
    client.post(CHAT, json=body).raise_for_status()
    return time.perf_counter() - start


def token_gaps(client, is_done):
    """Stream text until `is_done`, and return the seconds between its tokens."""
    body = {"model": MODEL, "prompt": "Once", "max_tokens": 4000, "ignore_eos": True}
    arrivals = []
    with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data:"):
                arrivals.append(time.perf_counter())
            if len(arrivals) > 1 and is_done():
                break
    return [later - earlier for earlier, later in pairwise(arrivals)]


def describe(gaps):
    return f"{len(gaps) / sum(gaps):.0f} tokens/s, longest pause {max(gaps):.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tree", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with serving(arguments.tree.resolve(), arguments.threads) as client:
        first_token_seconds(client, seed=0)
        times = [first_token_seconds(client, seed + 1) for seed in range(arguments.rounds)]
        print(f"first token: median {statistics.median(times):.2f} s, best {min(times):.2f} s")

        end = time.monotonic() + 2
        print("a stream alone:", describe(token_gaps(client, lambda: time.monotonic() > end)))
        with ThreadPoolExecutor(1) as pool:
            picture = pool.submit(first_token_seconds, client, arguments.rounds + 1)
            print("a stream beside a picture:", describe(token_gaps(client, picture.done)))
        print(f"first token beside a stream: {picture.result():.2f} s")


if __name__ == "__main__":
    main()
