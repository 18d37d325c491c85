"""Recognises text in a child process, because only a process can be stopped at a time limit."""

from __future__ import annotations

import asyncio
import contextlib
import json
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec
from typing import Any

from backends.contract.errors import GenerationError, RequestError
from backends.isolation.shares import Places
from backends.vision.limits import MediaLimits
from backends.vision.sources import Sources, check_size

_LONGEST_ANSWER = 64 << 20


class OcrMissingError(RequestError):
    status = 501
    kind = "server_error"


class OcrTimeoutError(RequestError):
    status = 504
    kind = "server_error"


class Recogniser:
    """The child starts with the first image, and reads one at a time."""

    def __init__(self, limits: MediaLimits, local_folder: str | None) -> None:
        self._limits, self._sources = limits, Sources(limits, local_folder)
        self._child: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._turn_of = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._places = Places(limits.requests, "waiting images (media.requests)")

    def require_installed(self) -> None:
        if not all(map(find_spec, ("rapidocr", "onnxruntime", "PIL", "python_multipart"))):
            raise OcrMissingError('OCR needs RapidOCR: run pip install ".[ocr]" in a clone')

    async def recognise(self, image: bytes | str, tenant: str = "") -> dict[str, Any]:
        """From a file's bytes, or from a URL."""
        with self._places.taken(tenant):
            if isinstance(image, str):
                image = await self._sources.read(image, self._limits.image_bytes)
            check_size(image, self._limits.image_bytes)
            # Only one of a tenant's images is in the common line, so tenants take turns.
            async with self._turn_of[tenant], self._turn:
                answer = await self._ask(image)
        if "refusal" in answer:
            raise RequestError(answer["refusal"])
        if "failure" in answer:
            raise GenerationError(f"text recognition failed: {answer['failure']}")
        return answer

    async def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.communicate(b"")

    async def _ask(self, image: bytes) -> dict[str, Any]:
        if self._child is None or self._child.returncode is not None:
            self._child = await _start_child()
        child, seconds = self._child, self._limits.ocr_seconds
        assert child.stdin
        assert child.stdout
        line = b""
        try:
            async with asyncio.timeout(seconds):
                child.stdin.write(b"%d %d\n%b" % (len(image), self._limits.pixels, image))
                line = await child.stdout.readline()
        except TimeoutError:
            message = f"text recognition took longer than the limit of {seconds:g} seconds"
            message += " (media.ocr_seconds)"
            raise OcrTimeoutError(message, code="timeout") from None
        finally:
            # Also when the client has left: a late answer would go to the next request.
            if not line.endswith(b"\n"):
                self._child = None
                child.stdin.close()
                with contextlib.suppress(ProcessLookupError):
                    child.kill()
        return json.loads(line) if self._child else {"failure": "its process ended"}


async def _start_child() -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "backends.ocr.worker"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Recognised text must never reach a log.
        stderr=subprocess.DEVNULL,
        limit=_LONGEST_ANSWER,
    )
