"""The real application, on a thread of the tests' own process."""

import asyncio
import gc
import socket
import threading
from concurrent.futures import Future

import uvicorn

from gateway.config.loading import load_config
from gateway.server.gateway import Gateway
from tests.support.server import Connection

_WAIT_SECONDS = 120


class InProcessServer(Connection):
    """Listens on loopback, so that real clients can ask it.

    It has no log, takes no signals, and lacks the guards of `tidemill serve` on connections.
    """

    def __init__(self, config_file):
        self._config = load_config({"config": str(config_file)}, {})
        self._listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(self._listener.getsockname()[1])
        self._started = Future()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._uvicorn = self._started.result(_WAIT_SECONDS)
        return self

    def __exit__(self, *_):
        self.close_clients()
        self._uvicorn.should_exit = True
        self._thread.join(_WAIT_SECONDS)

    def _run(self):
        try:
            with self._listener:
                asyncio.run(self._serve())
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _serve(self):
        gateway = Gateway(self._config)
        try:
            await gateway.load()
            settings = {"lifespan": "off", "ws": "none", "log_config": None}
            server = uvicorn.Server(uvicorn.Config(gateway.app, timeout_keep_alive=75, **settings))
            self._started.set_result(server)
            await server.serve([self._listener])
            at_once = asyncio.Event()
            at_once.set()
            await gateway.drain(at_once)
        finally:
            # Each model that closes collects garbage, which is slow over the tests' whole heap.
            gc.freeze()
            await gateway.service.catalog.close()
            await gateway.close()
