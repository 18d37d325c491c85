"""Reads text files as editors really save them."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any, TextIO

from backends.contract.errors import StartupError, one_line

# A thread that lets go of the GIL for many short reads can keep all others from getting it.
_BUFFER_BYTES = 1 << 20


def read_text(path: Path | str) -> str:
    """Read UTF-8 or, with a byte order mark, UTF-16. All line ends become newlines."""
    try:
        raw = Path(path).expanduser().read_bytes()
        text = raw.decode(_encoding(raw))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path} is not UTF-8 text (line {line}); save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, kind: type[Any] = dict) -> Any:
    """Read a JSON file as a `kind`, which is empty if there is no such file."""
    try:
        return kind(json.loads(path.read_bytes())) if path.exists() else kind()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError) as error:
        raise StartupError(f"{path} is malformed: {one_line(error)}") from error


def open_text(path: Path) -> TextIO:
    """Open a file that is too large for `read_text`. Invalid bytes become surrogates."""
    try:
        with path.open("rb") as file:
            encoding = _encoding(file.read(2))
        return path.open(buffering=_BUFFER_BYTES, encoding=encoding, errors="surrogateescape")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"
