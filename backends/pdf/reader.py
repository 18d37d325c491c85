"""Has each PDF read in a process of its own, and remembers the results."""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from backends.contract.errors import RequestError, UnavailableError
from backends.isolation.forker import ChildEndedError, Forker
from backends.vision.limits import MediaLimits
from backends.vision.sources import Sources

_CHILD_BYTES = 1 << 30
# What an entry of the cache takes besides its content.
_ENTRY_BYTES = 512
# Viewers accept other data before the signature, up to here.
_HEADER_BYTES = 1024


@dataclass(frozen=True)
class Page:
    text: str
    # Whether its text leaves out what it shows, as with a scan or a drawing.
    needs_picture: bool


@dataclass(frozen=True)
class PdfFile:
    data: bytes = field(repr=False)
    # Of the data and of the cache's scope, so that no client can tell what another has sent.
    digest: bytes


class PdfReader:
    """Reads PDFs within the limits. A chat sends its files with each turn, hence the cache."""

    def __init__(self, limits: MediaLimits, local_folder: str | None) -> None:
        self.limits = limits
        self._sources = Sources(limits, local_folder)
        self._forker = Forker("backends.pdf.extracting", lambda: limits, _CHILD_BYTES)
        self._lock = threading.Lock()
        # A child's answer, or as a string the cause of its refusal.
        self._answers: LRUCache[tuple[bytes, Sequence[int]], bytes | str] = LRUCache(
            limits.pdf_cache_bytes, getsizeof=_size_in_cache
        )

    def close(self) -> None:
        self._forker.close()

    def fetch(self, source: str, scope: bytes, raise_if_cancelled: Callable[[], None]) -> PdfFile:
        """Download or decode a file, and refuse one that is no PDF."""
        data = self._sources.read_blocking(source, self.limits.pdf_bytes, raise_if_cancelled)
        if b"%PDF-" not in data[:_HEADER_BYTES]:
            raise RequestError("it is no PDF, and other files are not read")
        digest = hashlib.sha256(scope)
        digest.update(data)
        return PdfFile(data, digest.digest())

    def pages(self, file: PdfFile, raise_if_cancelled: Callable[[], None]) -> list[Page]:
        return [Page(*page) for page in self._answer(file, (), raise_if_cancelled)]

    def pictures(
        self, file: PdfFile, indices: Sequence[int], raise_if_cancelled: Callable[[], None]
    ) -> dict[int, str]:
        """Draw pages. Return a PNG file in base64 for each index."""
        if not indices:
            return {}
        drawn = self._answer(file, tuple(indices), raise_if_cancelled)
        return dict(zip(indices, drawn, strict=True))

    def _answer(
        self, file: PdfFile, to_draw: Sequence[int], raise_if_cancelled: Callable[[], None]
    ) -> Any:
        key = (file.digest, to_draw)
        with self._lock:
            answer = self._answers.get(key)
        if answer is None:
            answer = self._ask_child(file, to_draw, raise_if_cancelled)
            if _size_in_cache(answer) <= self._answers.maxsize:
                with self._lock:
                    self._answers[key] = answer
        if isinstance(answer, str):
            raise RequestError(answer)
        return json.loads(answer)

    def _ask_child(
        self, file: PdfFile, to_draw: Sequence[int], raise_if_cancelled: Callable[[], None]
    ) -> bytes | str:
        """Return a new child's answer, or as a string what is wrong with the file."""
        seconds = self.limits.pdf_seconds
        child = self._forker.fork()
        try:
            return child.ask((file.data, to_draw), seconds, raise_if_cancelled)
        except ChildEndedError as error:
            if error.out_of_time:
                return f"reading it exceeds the limit of {seconds:g} seconds (media.pdf_seconds)"
            return "it is broken, or reading it takes too much memory"
        except UnavailableError:
            raise
        except RequestError as error:
            # That a client has left says nothing about its file.
            raise_if_cancelled()
            return str(error)
        finally:
            child.close()


def _size_in_cache(answer: bytes | str) -> int:
    return _ENTRY_BYTES + len(answer)
