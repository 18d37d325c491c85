"""Drops connections that stall, which ASGI gives an application no way to do."""

from __future__ import annotations

import asyncio
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.config.schema import Limits

# One large event may put a healthy reader far behind for a moment.
CATCH_UP_SECONDS = 2.0


def drop_stalled_readers(listener: socket.socket, limits: Limits) -> None:
    """Only the kernel knows whether what we wrote is being read. Connections inherit this."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = int(limits.stall_seconds * 1e3)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def guarded_protocol(limits: Limits) -> type[HttpToolsProtocol]:
    class GuardedProtocol(HttpToolsProtocol):
        _header_timer: asyncio.TimerHandle | None = None
        _backlog_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(limits.stall_bytes, limits.stall_bytes // 2)
            self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            _cancel(self._header_timer)
            _cancel(self._backlog_timer)
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            # Any byte stops uvicorn's timer for idle connections.
            if self._header_timer is None and self.cycle.response_complete:
                self._await_headers()

        def on_headers_complete(self) -> None:
            _cancel(self._header_timer)
            super().on_headers_complete()
            self._header_timer = None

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
