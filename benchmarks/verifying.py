"""Checking a reply against writing it: python -m benchmarks.verifying MODEL"""

import asyncio
import sys
import time
from statistics import median

import httpx
import orjson

from gateway.batches.rows import Row
from gateway.batches.verifying import Outcome, verify
from gateway.config.loading import load_config
from gateway.server.gateway import Gateway

CHAT = "/v1/chat/completions"
TOPICS = "a ferryman", "the last tide mill", "a lighthouse keeper's daughter"
TOKENS = 500


async def main(model):
    # Neither side may gain from the other's cached prompt or remembered reply.
    settings = {"model": model, "enable_prefix_caching": False, "enable_log_requests": False}
    writer = Gateway(load_config(settings | {"speculation": False}, {}))
    checker = Gateway(load_config(settings, {}))
    await writer.load()
    await checker.load()
    ratios = []
    async with httpx.AsyncClient(transport=httpx.ASGITransport(writer.app)) as client:
        for topic in TOPICS:
            messages = [{"role": "user", "content": f"Write a long story about {topic}."}]
            body = {"messages": messages, "max_tokens": TOKENS, "min_tokens": TOKENS}
            body["temperature"] = 0.8
            started = time.perf_counter()
            reply = await client.post(f"http://localhost{CHAT}", json=body)
            writing = time.perf_counter() - started
            row = Row(1, topic, url=CHAT, body=orjson.dumps(body))
            started = time.perf_counter()
            verdict = await verify(
                checker.service, checker.dialects.endpoints[CHAT], row, reply.json()
            )
            checking = time.perf_counter() - started
            assert verdict.outcome is Outcome.TRUE, verdict
            ratios.append(writing / checking)
            print(f"{writing:.1f} s to write, {checking:.1f} s to check: ratio {ratios[-1]:.2f}")
    stats = checker.service.catalog.entries[0].stats()
    print(f"median {median(ratios):.2f}; {stats.computed_tokens} rows in {stats.steps} steps")
    await writer.close()
    await checker.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
