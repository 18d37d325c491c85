"""A client for a running server, through Ollama's API."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any
from urllib.parse import quote

import httpx
import typer

from backends.contract.errors import RequestError, StartupError, one_line
from backends.contract.output import ContextReport, Delta
from backends.contract.request import Chat
from backends.contract.sampling import TUNING_FIELDS, SamplingParams
from gateway.http.documents import Json
from gateway.server.announcing import announced_urls

Url = Annotated[
    str | None, typer.Option(help="A server. Default: those that you run on this machine.")
]
ApiKey = Annotated[str | None, typer.Option(envvar="TIDEMILL_API_KEY", help="The server's key.")]

# A reply may wait for minutes, as its model loads.
_FOR_A_REPLY = httpx.Timeout(None, connect=5)
_FOR_A_LIST = httpx.Timeout(10)


class RunningServer:
    def __init__(self, url: str, api_key: str | None, *, is_local: bool) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        # A proxy that the environment names cannot reach this machine's loopback.
        self._uses_proxies = not is_local

    def offers(self, model: str) -> bool:
        with self._response("GET", f"/v1/models/{quote(model, safe='')}", allowed=404) as response:
            return response.is_success

    def loaded(self) -> list[Json]:
        return list(self._ask("GET", "/api/ps")["models"])

    def show(self, model: str) -> Json:
        return self._ask("POST", "/api/show", {"model": model})

    def unload(self, model: str) -> bool:
        """Have a model unloaded once it is idle. Return False if the server always keeps it."""
        body = {"model": model, "keep_alive": 0, "stream": False}
        return bool(self._ask("POST", "/api/generate", body)["done_reason"] == "unload")

    def reply(self, model: str, chat: Chat, sampling: SamplingParams) -> Generator[Delta]:
        given = asdict(sampling)
        options = {name: given[name] for name in (*TUNING_FIELDS, "seed", "stop")}
        options["num_predict"] = sampling.max_tokens
        body = {"model": model, "messages": chat.messages, "think": chat.thinking}
        with self._response("POST", "/api/chat", body | {"options": options}) as response:
            for line in _lines(response):
                yield _delta_in(json.loads(line))

    def _ask(self, method: str, path: str, body: Json | None = None) -> Json:
        with self._response(method, path, body) as response:
            return dict(json.loads(response.read()))

    @contextmanager
    def _response(
        self, method: str, path: str, body: Json | None = None, allowed: int | None = None
    ) -> Iterator[httpx.Response]:
        try:
            with httpx.stream(
                method,
                self.url + path,
                json=body,
                headers=self._headers,
                timeout=_FOR_A_REPLY if body else _FOR_A_LIST,
                trust_env=self._uses_proxies,
            ) as response:
                if response.status_code == 401:
                    raise RequestError(f"the server at {self.url} needs a valid --api-key")
                if not response.is_success and response.status_code != allowed:
                    raise RequestError(_message_in(json.loads(response.read())))
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
            raise RequestError(f"no answer from {self.url}: {one_line(error)}") from error


def running_servers(url: str | None, api_key: str | None) -> list[RunningServer]:
    """Return the server at `url`, or else those that this user runs here."""
    if url:
        return [RunningServer(url, api_key, is_local=False)]
    return [RunningServer(each, api_key, is_local=True) for each in announced_urls()]


def required_servers(url: str | None, api_key: str | None) -> list[RunningServer]:
    servers = running_servers(url, api_key)
    if not servers:
        raise StartupError("you run no server here; start one with tidemill serve, or give --url")
    return servers


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Split at line feeds alone. httpx also splits at characters that JSON leaves unescaped."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines


def _message_in(failure: Any) -> str:
    error = failure["error"]
    return str(error["message"] if isinstance(error, dict) else error)


def _delta_in(line: Json) -> Delta:
    if "error" in line:
        raise RequestError(_message_in(line))
    return Delta(
        text=line["message"]["content"],
        reasoning=line["message"].get("thinking", ""),
        finish_reason=line.get("done_reason"),
        context=ContextReport(**line["truncation"]) if "truncation" in line else None,
    )
