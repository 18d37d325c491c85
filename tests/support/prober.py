"""Asks for /health on a new connection every 10 ms until its input closes, then prints the results.

It does not wait for one answer before it asks again, or a long stall would count only once.
"""

import asyncio
import sys
import time

import uvloop

INTERVAL_SECONDS = 0.01


async def probe(port):
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
    reply = await reader.read()
    writer.close()
    return int(reply.split()[1]), time.perf_counter() - start


async def main(port):
    await probe(port)
    print("started", flush=True)
    stop, probes = asyncio.Event(), []
    asyncio.get_running_loop().add_reader(sys.stdin, stop.set)
    async with asyncio.timeout(180), asyncio.TaskGroup() as group:
        while not stop.is_set():
            probes.append(group.create_task(probe(port)))
            await asyncio.sleep(INTERVAL_SECONDS)
        asyncio.get_running_loop().remove_reader(sys.stdin)
    for each in probes:
        print(*each.result())


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
