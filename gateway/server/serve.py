"""Runs the application on a socket, from loading the models to the last reply."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
from collections.abc import Generator

import uvicorn
import uvloop

from backends.contract.errors import StartupError
from gateway.config.loading import ConfigSource
from gateway.config.schema import Config
from gateway.server.access import binds_loopback
from gateway.server.announcing import announced
from gateway.server.banner import banner
from gateway.server.gateway import Gateway
from gateway.server.logs import configure_logging
from gateway.server.protocol import drop_stalled_readers, guarded_protocol
from gateway.server.reloading import reload_backends_when, reload_keys_when, watch_store
from gateway.server.turnstile import ACCEPTS_PER_ITERATION, Turnstile

log = logging.getLogger("tidemill.server")

# Longer than a load balancer keeps idle connections, so that it is the one to close them.
KEEP_ALIVE_SECONDS = 75
BACKLOG = 4096
_MOST_FILES_ON_MACOS = 10240


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """Install no handlers: uvicorn's raise the signal again, which is no clean exit."""
        yield

    async def on_tick(self, counter: int) -> bool:
        # A full collection stops everything for 30 us a connection. Python makes one whenever the
        # heap has grown by a quarter, which in a flood is again and again.
        rounds = max(10, len(self.server_state.connections) // 10)
        gc.set_threshold(*gc.get_threshold()[:2], rounds)
        return await super().on_tick(counter)


def serve(source: ConfigSource) -> None:
    """Run the server until a signal stops it."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = source.read()
    configure_logging(config.server.log_format)
    _allow_many_connections()
    with _listen(config.server.host, config.server.port) as listener:
        if not (config.keys or binds_loopback(config.server.host)):
            log.warning("Anyone who can reach %s may use it: set --api-key", _url(listener))
        with announced(_url(listener)):
            uvloop.run(_run(config, listener, source))


def _allow_many_connections() -> None:
    """Raise the limit on open files. The usual 1,024 are too few to refuse a flood politely."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no limit, and refuses to be taken at its word.
    wanted = _MOST_FILES_ON_MACOS if most == resource.RLIM_INFINITY else most
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host} port {port}: {cause}") from error


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _run(config: Config, listener: socket.socket, source: ConfigSource) -> None:
    gateway = Gateway(config)
    turnstile = Turnstile()
    server = _Server(
        uvicorn.Config(
            gateway.app,
            http=turnstile.before(guarded_protocol(config.limits, gateway.dialects.default)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
    )
    stop = asyncio.Event()
    hurry = asyncio.Event()
    reload = asyncio.Event()
    _handle_signals(stop, hurry, reload)
    drop_stalled_readers(listener, config.limits)
    listeners = [listener.dup() for _ in range(ACCEPTS_PER_ITERATION)]
    serving = asyncio.create_task(server.serve(listeners))
    loading = asyncio.create_task(_keep_loaded(gateway, _url(listener), reload, source))
    loading.add_done_callback(lambda _: stop.set())
    await stop.wait()
    loading.cancel()
    await gateway.drain(hurry)
    await turnstile.emptied()
    server.should_exit = True
    await serving
    await gateway.close()
    with contextlib.suppress(asyncio.CancelledError):
        await loading


def _handle_signals(stop: asyncio.Event, hurry: asyncio.Event, reload: asyncio.Event) -> None:
    had_terminal = os.isatty(2)

    def on_interrupt() -> None:
        # A second Ctrl-C cuts the draining short.
        if stop.is_set():
            hurry.set()
        stop.set()

    def on_hangup() -> None:
        # The signal that asks for a reload also tells that a terminal has closed.
        if had_terminal and not os.isatty(2):
            stop.set()
        else:
            reload.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, on_interrupt)
    loop.add_signal_handler(signal.SIGHUP, on_hangup)


async def _keep_loaded(
    gateway: Gateway, url: str, reload: asyncio.Event, source: ConfigSource
) -> None:
    """Load the models, and then take over each change of the config."""
    reload_backends = asyncio.Event()
    # Keys can change while the first models still load.
    keys = asyncio.create_task(reload_keys_when(reload, gateway, source, done=reload_backends))
    try:
        await gateway.load()
        print(banner(gateway.service, url), flush=True)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(reload_backends_when(reload_backends, gateway, source))
            state = gateway.service.config.store_state
            if state is not None:
                tasks.create_task(watch_store(reload_backends, state))
    finally:
        keys.cancel()
