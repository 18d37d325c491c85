"""The server under test."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx
import orjson

from backends.contract.errors import StartupError, one_line
from gateway.cli.bench.stream import ReplyError, Sample, error_text, read_stream


def base_url(text: str) -> httpx.URL:
    """Return the API's base. A bare address gets /v1, and any other path is kept."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
        raise StartupError("--url must be an http or https address, such as http://localhost:8000")
    if url.userinfo or url.query:
        raise StartupError("--url takes no credentials and no query; pass a key with --api-key")
    path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions")
    return url.copy_with(path=f"{path or '/v1'}/", fragment=None)


class Target:
    def __init__(self, url: httpx.URL, api_key: str | None, seconds: float) -> None:
        if api_key and not all("!" <= character <= "~" for character in api_key):
            raise StartupError("--api-key must be printable ASCII without spaces")
        self.url = url
        self._seconds = seconds
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._tls = httpx.create_ssl_context()
        # One client for each connection: httpx's own pool scans all of them for every request,
        # which would show up in the timings at high concurrency.
        self._idle: list[httpx.AsyncClient] = []

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def only_model(self) -> str:
        """Return the name of the one model that the server lists."""
        try:
            async with self._request("GET", "models") as response:
                listing = orjson.loads(await response.aread())
            names = [str(model["id"]) for model in listing["data"]]
        except ReplyError as error:
            raise StartupError(f"cannot list the models at {self.url}models: {error}") from None
        except (ValueError, TypeError, KeyError):
            raise StartupError(f"{self.url}models is not a list of models; pass --model") from None
        if len(names) != 1:
            listed = error_text(", ".join(names)) or "no models"
            raise StartupError(f"choose a model with --model; the server lists {listed}")
        return names[0]

    async def measure(self, path: str, body: dict[str, Any], due: float | None = None) -> Sample:
        """Send one request and time its reply.

        The time counts from `due`, if given, so that a client that falls behind cannot hide a wait.
        """
        sample = Sample(time.perf_counter() if due is None else due)
        try:
            async with self._request("POST", path, body) as response:
                if "text/event-stream" not in response.headers.get("content-type", ""):
                    raise ReplyError("the reply is not an event stream")
                await read_stream(response.aiter_bytes(), sample)
        except ReplyError as error:
            sample.error = str(error)
        sample.ended = time.perf_counter()
        return sample

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Any = None
    ) -> AsyncIterator[httpx.Response]:
        reused = bool(self._idle)
        client = self._idle.pop() if reused else self._new_client()
        request = client.build_request(method, path, json=body)
        try:
            async with (
                asyncio.timeout(self._seconds),
                contextlib.aclosing(await _send(client, request, reused)) as response,
            ):
                if response.status_code != 200:
                    raise ReplyError(await _refusal(response))
                yield response
        except TimeoutError:
            raise ReplyError(f"no complete reply within {self._seconds:g} s (--timeout)") from None
        except httpx.ConnectError as error:
            raise ReplyError(f"cannot connect ({one_line(error)})") from None
        except httpx.HTTPError as error:
            raise ReplyError(f"the connection failed ({one_line(error)})") from None
        finally:
            self._idle.append(client)

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self.url, headers=self._headers, verify=self._tls, timeout=None
        )


async def _send(client: httpx.AsyncClient, request: httpx.Request, reused: bool) -> httpx.Response:
    try:
        return await client.send(request, stream=True)
    except (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):
        if not reused:
            raise
    # Some servers close a connection after a stream without notice, just as it is used again.
    return await client.send(request, stream=True)


async def _refusal(response: httpx.Response) -> str:
    try:
        reason = error_text(orjson.loads(await response.aread()))
    except ValueError:
        reason = response.reason_phrase
    hint = " (check --api-key)" if response.status_code == 401 else ""
    return f"HTTP {response.status_code}: {reason}{hint}"
