"""Drops connections that stall, which ASGI gives an application no way to do."""

from __future__ import annotations

import asyncio
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.config.schema import Limits

# One large event may put a healthy reader far behind for a moment.
CATCH_UP_SECONDS = 2.0


def guarded_protocol(limits: Limits) -> type[HttpToolsProtocol]:
    class GuardedProtocol(HttpToolsProtocol):
        _header_timer: asyncio.TimerHandle | None = None
        _backlog_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(limits.stall_bytes, limits.stall_bytes // 2)
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                # Only the kernel knows whether what we wrote is being read.
                option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT
                transport.get_extra_info("socket").setsockopt(
                    *option, int(limits.stall_seconds * 1e3)
                )
            self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            _cancel(self._header_timer)
            _cancel(self._backlog_timer)
            super().connection_lost(exc)

        def on_headers_complete(self) -> None:
            _cancel(self._header_timer)
            super().on_headers_complete()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self.cycle.response_complete and not self.transport.is_closing():
                self._await_headers()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._backlog_timer = self.loop.call_later(CATCH_UP_SECONDS, self._drop_if_streaming)

        def resume_writing(self) -> None:
            _cancel(self._backlog_timer)
            super().resume_writing()

        def _await_headers(self) -> None:
            _cancel(self._header_timer)
            self._header_timer = self.loop.call_later(limits.body_seconds, self.transport.close)

        def _drop_if_streaming(self) -> None:
            if not self.cycle.response_complete:
                self.transport.abort()

    return GuardedProtocol


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
