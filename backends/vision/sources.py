"""From a data URL, bare base64, or a file or web URL, to a bounded number of bytes."""

from __future__ import annotations

import asyncio
import base64
import functools
import os
import re
import threading
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from urllib.parse import unquote, urlsplit

from backends.contract.errors import RequestError, StartupError
from backends.vision.fetch import Fetcher
from backends.vision.limits import SIZE_KEYS, MediaLimits

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,30}):")
_WEB_SCHEMES = ("http", "https")
_POLL_SECONDS = 0.1


class Sources:
    """Reads the bytes that an attachment's source names or holds."""

    def __init__(self, limits: MediaLimits, local_folder: str | None) -> None:
        self._fetcher = Fetcher(limits)
        self._folder = Path(local_folder).expanduser().resolve() if local_folder else None
        if self._folder and not self._folder.is_dir():
            raise StartupError(f"allowed_local_media_path: {local_folder} is not a folder")

    async def read(self, source: str, max_bytes: int) -> bytes:
        if _scheme(source) in _WEB_SCHEMES:
            return await self._fetcher.get(source, max_bytes)
        return await asyncio.to_thread(self._read_local, source, max_bytes)

    def read_blocking(
        self, source: str, max_bytes: int, raise_if_cancelled: Callable[[], None]
    ) -> bytes:
        """Read on the calling thread. `raise_if_cancelled` raises to stop a download."""
        raise_if_cancelled()
        if _scheme(source) not in _WEB_SCHEMES:
            return self._read_local(source, max_bytes)
        fetch = self._fetcher.get(source, max_bytes)
        download = asyncio.run_coroutine_threadsafe(fetch, _download_loop())
        try:
            while not futures.wait([download], _POLL_SECONDS).done:
                raise_if_cancelled()
            return download.result()
        finally:
            download.cancel()

    def _read_local(self, source: str, max_bytes: int) -> bytes:
        scheme = _scheme(source)
        if scheme == "file":
            data = self._read_file(source, max_bytes + 1)
        elif scheme == "data":
            data = _decode_base64(_payload(source))
        elif scheme is None:
            data = _decode_base64(source)
        else:
            raise RequestError(f"a URL's scheme must be data, http, https or file, not {scheme}")
        check_size(data, max_bytes)
        return data

    def _read_file(self, url: str, count: int) -> bytes:
        if self._folder is None:
            raise RequestError("file URLs need the server's --allowed-local-media-path")
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path), strict=True))
            inside = parts.netloc in ("", "localhost") and path.is_relative_to(self._folder)
            if inside and path.is_file():
                with path.open("rb") as file:
                    return file.read(count)
        except (OSError, ValueError):
            pass
        # One message for all causes, so that it does not tell which files exist elsewhere.
        raise RequestError("the URL names no readable file under --allowed-local-media-path")


def check_size(data: bytes, max_bytes: int) -> None:
    if len(data) > max_bytes:
        raise RequestError(f"the file exceeds the limit of {max_bytes} bytes ({SIZE_KEYS})")


@functools.cache
def _download_loop() -> asyncio.AbstractEventLoop:
    """Return the process's one event loop for downloads, which starts with the first of them.

    It is not the server's loop, since the Python API has none, or has its caller's blocked.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tidemill-downloads", daemon=True).start()
    return loop


def _scheme(source: str) -> str | None:
    match = _SCHEME.match(source)
    return match[1].lower() if match else None


def _payload(url: str) -> str:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("a data URL must have the form data:TYPE;base64,DATA")
    return payload


def _decode_base64(text: str) -> bytes:
    try:
        compact = text.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        padding = b"=" * (-len(compact) % 4)
        return base64.b64decode(compact + padding, altchars=b"-_", validate=True)
    except ValueError:
        raise RequestError("the data is neither a URL nor valid base64") from None
