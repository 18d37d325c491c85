"""Recognises text in a child process, because only a process can be stopped at a time limit."""

from __future__ import annotations

import asyncio
import json
import threading
from collections import defaultdict
from concurrent.futures import CancelledError, ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

from backends.contract.errors import GenerationError, RequestError
from backends.isolation.forker import Child, ChildEndedError, Forker
from backends.isolation.shares import Places
from backends.runtime.machine import usable_cpus
from backends.vision.limits import MediaLimits
from backends.vision.sources import Sources, check_size

# The child's limit is on address space, of which each thread reserves a stack and a heap.
_BASE_BYTES = 6 << 30
_BYTES_PER_THREAD = 512 << 20
_BYTES_PER_PIXEL = 40


class OcrMissingError(RequestError):
    status = 501
    kind = "server_error"


class OcrTimeoutError(RequestError):
    status = 504
    kind = "server_error"


class Recogniser:
    """Recognises one image at a time, in a child that starts with the first image."""

    def __init__(self, limits: MediaLimits, local_folder: str | None) -> None:
        self._limits = limits
        self._sources = Sources(limits, local_folder)
        memory = _BASE_BYTES + _BYTES_PER_THREAD * usable_cpus() + _BYTES_PER_PIXEL * limits.pixels
        self._forker = Forker("backends.ocr.worker", lambda: limits.pixels, memory)
        # Only this thread uses the child.
        self._thread = ThreadPoolExecutor(1, "tidemill-ocr")
        self._child: Child | None = None
        self._turn = asyncio.Lock()
        self._turn_of = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._places = Places(limits.requests, "waiting images (media.requests)")

    def require_installed(self) -> None:
        if not all(map(find_spec, ("rapidocr", "onnxruntime", "PIL"))):
            raise OcrMissingError('OCR needs RapidOCR: run pip install ".[ocr]" in a clone')

    async def recognise(self, image: bytes | str, tenant: str = "") -> dict[str, Any]:
        """Return the text and the lines of an image, given as a file or as a URL."""
        with self._places.taken(tenant):
            if isinstance(image, str):
                image = await self._sources.read(image, self._limits.image_bytes)
            check_size(image, self._limits.image_bytes)
            # Only one of a tenant's images is in the common line, so tenants take turns.
            async with self._turn_of[tenant], self._turn:
                answer = await self._ask(image)
        if "failure" in answer:
            raise GenerationError(f"text recognition failed: {answer['failure']}")
        return answer

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._forker.close)

    async def _ask(self, image: bytes) -> dict[str, Any]:
        seconds = self._limits.ocr_seconds
        abandoned = threading.Event()
        try:
            async with asyncio.timeout(seconds):
                work = self._thread.submit(self._ask_child, image, abandoned)
                return dict(json.loads(await asyncio.wrap_future(work)))
        except TimeoutError:
            message = (
                f"text recognition took longer than the limit of {seconds:g} seconds "
                "(media.ocr_seconds)"
            )
            raise OcrTimeoutError(message, code="timeout") from None
        except ChildEndedError:
            return {"failure": "its process ended"}
        finally:
            # This ends a child that is still at work, also when the client has left.
            abandoned.set()

    def _ask_child(self, image: bytes, abandoned: threading.Event) -> bytes:
        def raise_if_cancelled() -> None:
            if abandoned.is_set():
                raise CancelledError

        if self._child is None or not self._child.is_alive:
            if self._child:
                self._child.close()
            self._child = self._forker.fork()
        # The limit on the clock comes first, even if every core is busy until then.
        cpu_seconds = 1 + self._limits.ocr_seconds * usable_cpus()
        return self._child.ask(image, cpu_seconds, raise_if_cancelled)
