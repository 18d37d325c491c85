"""Downloads a model that a client asks for, where the operator has allowed that."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial

from backends.contract.errors import NotFoundError, RequestError, StartupError, one_line
from backends.runtime.options import LocalOptions
from backends.weights.hub import hub_name, locate_on_hub
from backends.weights.hub_cache import cache_folder
from backends.weights.snapshots import DownloadProgress
from backends.weights.store import store_state
from gateway.serving.loader import run_on_daemon_thread
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

_REPORT_SECONDS = 0.2
# The server notices a change of the store within seconds, and then looks at every model in it.
_LONGEST_RELOAD_SECONDS = 300


def needs_pull(service: Service, model: str) -> bool:
    """Tell whether a model is missing. If it may not be downloaded, refuse."""
    with suppress(NotFoundError):
        service.catalog.resolve(model)
        return False
    if not service.config.server.allow_pull:
        raise RequestError(
            f"{model!r:.200} is not served here, and this server downloads nothing unless it has "
            "--allow-pull; on its machine, run: tidemill pull MODEL",
            param="model",
            code="unsupported_route",
        )
    return True


async def pull(
    service: Service, state: RequestState, model: str
) -> AsyncGenerator[DownloadProgress]:
    """Download a model, and wait until it is served. Yield the progress now and then."""
    progress = DownloadProgress()
    download = asyncio.create_task(_download_in_turn(service, model, progress))
    try:
        while not download.done():
            async with state.interruptible():
                await asyncio.wait([download], timeout=_REPORT_SECONDS)
            yield progress
        download.result()
    finally:
        progress.is_cancelled = True
        download.cancel()
    deadline = time.monotonic() + _LONGEST_RELOAD_SECONDS
    while service.config.store_state != await run_on_daemon_thread(store_state):
        if not needs_pull(service, model) or time.monotonic() > deadline:
            break
        async with state.interruptible():
            await asyncio.sleep(_REPORT_SECONDS)
        yield progress
    service.catalog.resolve(model)


async def _download_in_turn(service: Service, model: str, progress: DownloadProgress) -> None:
    async with service.one_download:
        try:
            await run_on_daemon_thread(partial(_download, model, progress))
        except StartupError as error:
            # A client is told no path of this machine.
            message = one_line(error).replace(f"{cache_folder()}/", "")
            raise RequestError(message, param="model") from error


def _download(model: str, progress: DownloadProgress) -> None:
    from backends.offline.survey import outlook

    # Only the hub is asked, so that a client cannot learn which paths exist.
    locate_on_hub(model, progress=progress)
    survey = outlook(LocalOptions(hub_name(model)))
    if survey.task is None:
        raise StartupError(f"{model} is downloaded, but cannot be served: {survey.cause}")
