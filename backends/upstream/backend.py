"""The `upstream` backend kind."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import anyio
import httpx

from backends.contract.backend import Backend, BackendInfo
from backends.contract.errors import BadGatewayError, StartupError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from backends.contract.settings import check_minimums, limit
from backends.upstream.replies import event_data, read_deltas, upstream_error
from backends.upstream.requests import upstream_request

# Fields beyond OpenAI's that a server honours, by the owner it names in /v1/models. None is all.
_EXTENSIONS: dict[str, tuple[str, ...] | None] = {
    "tidemill": None,
    "vllm": None,
    "llamacpp": ("top_k", "min_p", "ignore_eos", "chat_template_kwargs"),
}


@dataclass(frozen=True)
class UpstreamOptions:
    url: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    api_key_env: str | None = None
    extra_fields: tuple[str, ...] = ()
    connect_seconds: float = limit(3.0, 0.01)
    read_seconds: float = limit(600.0, 0.01)
    health_seconds: float = limit(2.0, 0.01)

    def __post_init__(self) -> None:
        check_minimums(self)
        try:
            url = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise StartupError(f"url is not valid: {error}") from error
        if url.scheme not in ("http", "https") or not url.host or url.userinfo:
            raise StartupError("url must be http(s)://host[:port][/path], with no credentials")
        if self.api_key_env and not os.environ.get(self.api_key_env):
            raise StartupError(f"api_key_env names {self.api_key_env}, which is not set")


class UpstreamBackend(Backend):
    Options = UpstreamOptions
    options: UpstreamOptions

    def __init__(self, options: UpstreamOptions) -> None:
        super().__init__(options)
        url = httpx.URL(options.url)
        key = os.environ[options.api_key_env] if options.api_key_env else options.api_key
        self._settings: dict[str, Any] = {
            "base_url": url if url.path.strip("/") else url.join("/v1"),
            "headers": {"authorization": f"Bearer {key.strip()}"} if key else {},
            "trust_env": False,
        }
        self._client = httpx.AsyncClient(
            **self._settings,
            timeout=httpx.Timeout(options.read_seconds, connect=options.connect_seconds),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=64),
        )
        self._listed: dict[str, Any] = {}
        self._problem: str | None = None
        self._closed = threading.Event()

    def load(self) -> None:
        """An upstream that is down does not stop the start: it may come up later."""
        prober = httpx.Client(**self._settings, timeout=self.options.connect_seconds)
        self._problem = self._probe(prober)
        threading.Thread(target=self._keep_probing, args=(prober,), daemon=True).start()

    async def close(self) -> None:
        self._closed.set()
        await self._client.aclose()

    def problem(self) -> str | None:
        return self._problem

    def info(self) -> BackendInfo:
        return BackendInfo("upstream", self._listed.get("max_model_len"))

    def _keep_probing(self, prober: httpx.Client) -> None:
        with contextlib.closing(prober):
            while not self._closed.wait(self.options.health_seconds):
                self._problem = self._probe(prober)

    def _probe(self, prober: httpx.Client) -> str | None:
        wanted = self.options.model
        try:
            if (response := prober.get("models")).status_code != 200:
                return f"the upstream server answers {response.status_code}"
            models = response.json()["data"]
            names = (wanted, f"{wanted}:latest")
            self._listed = next(model for model in models if not wanted or model["id"] in names)
        except httpx.HTTPError as error:
            return f"the upstream server is unreachable ({type(error).__name__})"
        except (ValueError, LookupError, TypeError, StopIteration):
            return f"the upstream server does not list {wanted or 'any model'}"
        return None

    def _extensions(self) -> Collection[str] | None:
        known = _EXTENSIONS.get(self._listed.get("owned_by", ""), ())
        return None if known is None else (*known, *self.options.extra_fields)

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[AsyncIterator[Delta]]:
        path, body = upstream_request(request, self._extensions())
        body |= {"model": self._listed.get("id"), "stream": True}
        body["stream_options"] = {"include_usage": True}
        with _transport_errors():
            outgoing = self._client.build_request("POST", path, json=body)
            response = await self._client.send(outgoing, stream=True)
        try:
            if response.status_code != 200:
                with _transport_errors():
                    raise upstream_error(response.status_code, await response.aread())
            async with (
                contextlib.aclosing(_chunks(response)) as chunks,
                contextlib.aclosing(event_data(chunks)) as events,
                contextlib.aclosing(read_deltas(events, request)) as deltas,
            ):
                yield deltas
        finally:
            # Closing the connection is what cancels the upstream's work.
            with anyio.CancelScope(shield=True):
                await response.aclose()


@contextlib.contextmanager
def _transport_errors() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise BadGatewayError(f"the upstream connection failed ({type(error).__name__})") from error


async def _chunks(response: httpx.Response) -> AsyncGenerator[bytes]:
    with _transport_errors():
        async for chunk in response.aiter_bytes():
            yield chunk
