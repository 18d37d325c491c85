"""Drops connections that stall or send endless headers, and declines offers of other protocols.

An ASGI application can do neither.
"""

from __future__ import annotations

import asyncio
import socket
from typing import Any

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from backends.contract.errors import RequestError
from gateway.config.schema import Limits
from gateway.dialects.dialect import Dialect

# One large event may put a healthy reader far behind for a moment.
CATCH_UP_SECONDS = 2.0
# How long a refused connection stays open, so that its client can read the reply.
_LINGER_SECONDS = 2.0


def drop_stalled_readers(listener: socket.socket, limits: Limits) -> None:
    """Have the kernel drop the listener's connections whose data is not being read."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = int(limits.stall_seconds * 1e3)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


class HeadersTooLargeError(RequestError):
    status = 431


class _DecliningParser:
    """An HTTP parser that ignores offers to upgrade, such as Java's of h2c.

    httptools takes all that follows an offer for the new protocol. So we parse such a request
    again without the offer, and then it has its body.
    """

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        self._protocol = protocol
        self._start()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def _start(self) -> None:
        self._parser = httptools.HttpRequestParser(self._protocol)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    @property
    def has_offer(self) -> bool:
        return self._parser.should_upgrade() and self._parser.get_method() != b"CONNECT"

    def feed_data(self, data: bytes | memoryview) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self.has_offer:
                    raise
                data = memoryview(data)[upgrade.args[0] :]
                head = self._head()
            self._start()
            self._parser.feed_data(head)

    def _head(self) -> bytes:
        method = self._parser.get_method()
        version = self._parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (method, self._protocol.url, version)]
        lines += [
            b"%b: %b" % (name, value)
            for name, value in self._protocol.headers
            if name != b"upgrade"
        ]
        return b"\r\n".join([*lines, b"", b""])


def guarded_protocol(limits: Limits, dialect: Dialect) -> type[HttpToolsProtocol]:
    """Return uvicorn's HTTP protocol, with our limits on headers and on stalled readers."""
    limit = f"{limits.header_bytes} bytes (limits.header_bytes)"
    error = HeadersTooLargeError(f"the headers exceed the limit of {limit}")
    body = orjson.dumps(dialect.errors.render(error))
    refusal = (
        b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    )

    class GuardedProtocol(HttpToolsProtocol):
        _header_timer: asyncio.TimerHandle | None = None
        _backlog_timer: asyncio.TimerHandle | None = None
        # Received since the parser last had a head or a chunk of body for us. It buffers them all.
        _unparsed_bytes = 0
        _refused = False

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self.parser = self._declining = _DecliningParser(self)  # type: ignore[assignment]
            transport.set_write_buffer_limits(limits.stall_bytes, limits.stall_bytes // 2)
            self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            _cancel(self._header_timer)
            _cancel(self._backlog_timer)
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self._refused:
                return
            self._unparsed_bytes += len(data)
            super().data_received(data)
            if self._unparsed_bytes > limits.header_bytes:
                self._refuse_headers()
            # Any byte stops uvicorn's timer for idle connections.
            elif self._header_timer is None and self.cycle.response_complete:
                self._await_headers()

        def on_headers_complete(self) -> None:
            self._unparsed_bytes = 0
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > limits.header_bytes:
                self._refuse_headers()
                raise HeadersTooLargeError(str(error))  # This stops the parser.
            if self._declining.has_offer:
                return
            _cancel(self._header_timer)
            super().on_headers_complete()
            self._header_timer = None

        def on_message_complete(self) -> None:
            if not self._declining.has_offer:
                super().on_message_complete()

        def on_body(self, body: bytes) -> None:
            self._unparsed_bytes = 0
            super().on_body(body)

        def send_400_response(self, msg: str) -> None:
            if not self._refused:
                super().send_400_response(msg)

        def _refuse_headers(self) -> None:
            self._refused = True
            _cancel(self._header_timer)
            if self.cycle and not self.cycle.response_complete:
                self.transport.close()
                return
            self.transport.write(refusal)
            # Closing on unread data sends a reset, which could overtake the reply.
            self.transport.write_eof()
            self._header_timer = self.loop.call_later(_LINGER_SECONDS, self.transport.close)

        def pause_writing(self) -> None:
            super().pause_writing()
            self._backlog_timer = self.loop.call_later(CATCH_UP_SECONDS, self._drop_if_streaming)

        def resume_writing(self) -> None:
            _cancel(self._backlog_timer)
            super().resume_writing()

        def _await_headers(self) -> None:
            self._header_timer = self.loop.call_later(limits.body_seconds, self.transport.close)

        def _drop_if_streaming(self) -> None:
            if not self.cycle.response_complete:
                self.transport.abort()

    return GuardedProtocol


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
