"""The `upstream` backend kind."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import unquote

import anyio
import httpx

from backends.contract.backend import Backend, BackendInfo
from backends.contract.errors import (
    CONTEXT_LENGTH_EXCEEDED,
    BadGatewayError,
    RequestError,
    StartupError,
)
from backends.contract.output import Delta
from backends.contract.questions import Decision
from backends.contract.request import GenerationRequest, Pooling
from backends.contract.settings import check_minimums, limit
from backends.isolation.shares import TenantPool
from backends.upstream.decisions import decision_request, read_answers
from backends.upstream.lines import event_data, extend, whole_body
from backends.upstream.listing import ListedModel, find_model, valid_identity
from backends.upstream.pooling import batches, pooling_request, read_vectors
from backends.upstream.replies import read_deltas, upstream_error
from backends.upstream.reply import UpstreamReply
from backends.upstream.requests import SAMPLER_FIELDS, WINDOW_FIELDS, resume_field, upstream_request
from backends.upstream.silence import SilenceWatch, is_silence
from backends.upstream.speech import read_stream, read_whole, speech_form

# A small compressed chunk could hold gigabytes.
_HEADERS = {"accept-encoding": "identity"}
# Fields beyond OpenAI's that a server honours, by the program that it names. None is all.
_EXTENSIONS: dict[str, tuple[str, ...] | None] = {
    "tidemill": None,
    "vllm": None,
    "llamacpp": (
        "top_k",
        "min_p",
        "ignore_eos",
        "chat_template_kwargs",
        *WINDOW_FIELDS,
        *SAMPLER_FIELDS,
    ),
}
# These answer a probe while they compute. A simpler server may be silent because it is at work.
_ALWAYS_ANSWERING = ("tidemill", "vllm", "llamacpp", "sglang")


@dataclass(frozen=True)
class UpstreamOptions:
    """The config keys of an upstream backend."""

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
    """Forwards requests to one model of another server, and probes that server's health."""

    Options = UpstreamOptions
    options: UpstreamOptions

    def __init__(self, options: UpstreamOptions) -> None:
        super().__init__(options)
        url = httpx.URL(options.url)
        api_key = os.environ[options.api_key_env] if options.api_key_env else options.api_key
        headers = dict(_HEADERS)
        if api_key:
            headers["authorization"] = f"Bearer {api_key.strip()}"
        self._settings: dict[str, Any] = {
            "base_url": url if url.path.strip("/") else url.join("/v1"),
            "headers": headers,
            "trust_env": False,
        }
        self._client = httpx.AsyncClient(
            **self._settings,
            timeout=httpx.Timeout(options.read_seconds, connect=options.connect_seconds),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=64),
        )
        self._listed = ListedModel()
        self._large_requests = TenantPool(2)
        self._problem: str | None = None
        self._silence = SilenceWatch()
        self._closed = threading.Event()

    def load(self) -> None:
        # An upstream that is down does not stop the start: it may come up later.
        prober = httpx.Client(**self._settings, timeout=self.options.connect_seconds)
        self._problem = self._probe(prober)
        threading.Thread(target=self._keep_probing, args=(prober,), daemon=True).start()

    async def close(self) -> None:
        self._closed.set()
        await self._client.aclose()

    def problem(self) -> str | None:
        return self._problem

    def info(self) -> BackendInfo:
        return self._listed.info

    def _keep_probing(self, prober: httpx.Client) -> None:
        with contextlib.closing(prober):
            while not self._closed.wait(self.options.health_seconds):
                self._problem = self._probe(prober)

    def _probe(self, prober: httpx.Client) -> str | None:
        """Ask for the list of models. Return why the upstream cannot serve, if so."""
        wanted = self.options.model
        body = bytearray()
        is_missed = False
        try:
            with prober.stream("GET", "models") as response:
                if response.status_code != 200:
                    return f"the upstream server answers {response.status_code}"
                for chunk in response.iter_bytes():
                    extend(body, chunk)
            listed = find_model(bytes(body), wanted)
        except httpx.HTTPError as error:
            is_missed = is_silence(error) and self._listed.program in _ALWAYS_ANSWERING
            return f"the upstream server is unreachable ({type(error).__name__})"
        except (ValueError, BadGatewayError):
            return "the upstream server's list of models is malformed"
        finally:
            self._silence.note_probe(is_missed=is_missed)
        if listed is None:
            return f"the upstream server does not list {wanted or 'any model'}"
        if listed.awaits_load:
            # It most likely loads what it had, and each reply's header tells for sure.
            listed = replace(listed, identity=self._listed.identity)
        self._listed = listed
        return None

    def _extensions(self) -> Collection[str] | None:
        """Return the fields beyond OpenAI's that the upstream honours, or None for all."""
        known = _EXTENSIONS.get(self._listed.program, ())
        return None if known is None else (*known, *self.options.extra_fields)

    def _fields_beyond_vllms(self) -> Collection[str]:
        """Return fields that the upstream honours, among them any that vLLM lacks."""
        if self._listed.program == "tidemill":
            return (*WINDOW_FIELDS, *SAMPLER_FIELDS, "logprobs_mode")
        return self._extensions() or self.options.extra_fields

    def _outgoing(self, request: GenerationRequest) -> httpx.Request:
        if request.transcription:
            is_tidemill = self._listed.program == "tidemill"
            form = speech_form(request, self._extensions(), is_tidemill=is_tidemill)
            fields = {**form.fields, "model": self._listed.name}
            return self._client.build_request(
                "POST", form.path, data=fields, files={"file": form.file}
            )
        if request.decision:
            is_tidemill = self._listed.program == "tidemill"
            path, body = decision_request(
                request, request.decision, self._extensions(), is_tidemill=is_tidemill
            )
        elif request.pooling:
            path, body = pooling_request(request, request.pooling, self._extensions())
        else:
            honoured = self._fields_beyond_vllms()
            has_window = any(name in honoured for name in WINDOW_FIELDS)
            path, body = upstream_request(
                request,
                self._extensions(),
                has_window=has_window,
                samplers=honoured,
                has_logprobs_mode="logprobs_mode" in honoured,
            )
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            if self._listed.may_be_exact:
                body |= resume_field(request)
        body["model"] = self._listed.name
        try:
            return self._client.build_request("POST", path, json=body)
        except ValueError as error:
            raise RequestError(f"the request cannot be written as JSON: {error}") from error

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[AsyncIterator[Delta]]:
        reply = UpstreamReply(self._listed)
        async with contextlib.AsyncExitStack() as stack:
            if request.transcription:
                reply.deltas = await stack.enter_async_context(self._transcribed(request, reply))
                yield reply
                return
            if request.decision:
                decided = self._decided(request, request.decision, reply)
                reply.deltas = await stack.enter_async_context(contextlib.aclosing(decided))
                yield reply
                return
            if request.pooling:
                pooled = self._pooled(request, request.pooling, reply)
                reply.deltas = await stack.enter_async_context(contextlib.aclosing(pooled))
                yield reply
                return
            try:
                chunks = await stack.enter_async_context(self._exchange(request, reply))
            except RequestError as error:
                if request.sampling.max_tokens is None or not _wants_fewer_tokens(error):
                    raise
                unlimited = self._without_limit(request, reply, error)
                chunks = await stack.enter_async_context(unlimited)
            events = await stack.enter_async_context(contextlib.aclosing(event_data(chunks)))
            deltas = read_deltas(events, request)
            reply.deltas = await stack.enter_async_context(contextlib.aclosing(deltas))
            yield reply

    @contextlib.asynccontextmanager
    async def _without_limit(
        self, request: GenerationRequest, reply: UpstreamReply, refusal: RequestError
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Ask for all tokens that are left, which are fewer than the refused `max_tokens`."""
        sampling = replace(request.sampling, max_tokens=None)
        unlimited = replace(request, sampling=sampling, default_max_tokens=None)
        async with contextlib.AsyncExitStack() as stack:
            try:
                chunks = await stack.enter_async_context(self._exchange(unlimited, reply))
            except RequestError as error:
                # Not every server takes a completion without a limit. The first refusal says more.
                if error.status == 400 and error.code != CONTEXT_LENGTH_EXCEEDED:
                    raise refusal from None
                raise
            yield chunks

    @contextlib.asynccontextmanager
    async def _transcribed(
        self, request: GenerationRequest, reply: UpstreamReply
    ) -> AsyncIterator[AsyncIterator[Delta]]:
        is_streamed = self._listed.program == "tidemill"

        async def deltas(chunks: AsyncIterator[bytes]) -> AsyncGenerator[Delta]:
            if not is_streamed:
                read = partial(read_whole, await whole_body(chunks), request)
                yield await self._large_requests.run(request.sender.tenant, read)
                return
            async with contextlib.aclosing(event_data(chunks)) as events:
                async for delta in read_stream(events):
                    yield delta

        async with (
            self._exchange(request, reply) as chunks,
            contextlib.aclosing(deltas(chunks)) as transcribed,
        ):
            yield transcribed

    async def _pooled(
        self, request: GenerationRequest, pooling: Pooling, reply: UpstreamReply
    ) -> AsyncGenerator[Delta]:
        for first, batch in batches(request):
            async with self._exchange(batch, reply) as chunks:
                body = await whole_body(chunks)
            read = partial(read_vectors, body, batch, pooling, first)
            for delta in await self._large_requests.run(request.sender.tenant, read):
                # The receipts of parts do not add up to the one that a replica gives for all.
                if batch.choices < request.choices:
                    delta.receipt = None
                yield delta

    async def _decided(
        self, request: GenerationRequest, decision: Decision, reply: UpstreamReply
    ) -> AsyncGenerator[Delta]:
        async with self._exchange(request, reply) as chunks:
            body = await whole_body(chunks)
        read = partial(read_answers, body, decision)
        for delta in await self._large_requests.run(request.sender.tenant, read):
            yield delta

    @contextlib.asynccontextmanager
    async def _exchange(
        self, request: GenerationRequest, reply: UpstreamReply
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Send the request, and give the body of a reply that is no error."""
        if request.sender.has_large_body:
            build = partial(self._outgoing, request)
            outgoing = await self._large_requests.run(request.sender.tenant, build)
        else:
            outgoing = self._outgoing(request)
        with _transport_errors():
            async with self._silence.waiting():
                response = await self._client.send(outgoing, stream=True)
        try:
            async with contextlib.aclosing(_chunks(response, self._silence)) as chunks:
                if response.status_code != 200:
                    raise upstream_error(response.status_code, await whole_body(chunks))
                for name in response.headers.get_list("x-tidemill-ignored", split_commas=True):
                    request.sender.ignored.add(unquote(name))
                if self._listed.may_be_exact:
                    # It may have been started with other weights since the last probe.
                    told = valid_identity(response.headers.get("x-tidemill-identity"))
                    self._listed = replace(self._listed, identity=told)
                    reply.note_identity(told)
                yield chunks
        finally:
            # Closing the connection is what cancels the upstream's work.
            with anyio.CancelScope(shield=True):
                await response.aclose()


def _wants_fewer_tokens(error: RequestError) -> bool:
    names_it = error.param == "max_tokens" or error.code == CONTEXT_LENGTH_EXCEEDED
    return error.status == 400 and names_it


@contextlib.contextmanager
def _transport_errors() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise BadGatewayError(f"the upstream connection failed ({type(error).__name__})") from error


async def _chunks(response: httpx.Response, silence: SilenceWatch) -> AsyncGenerator[bytes]:
    """Yield a response's body, for as long as the upstream gives signs of life."""
    chunks = response.aiter_bytes()
    with _transport_errors():
        while True:
            async with silence.waiting():
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk
