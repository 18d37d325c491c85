"""Parses a multipart form whose one file is too large to hold."""

from __future__ import annotations

from collections.abc import Callable

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from backends.contract.errors import RequestError

_MOST_PARTS = 32
_FIELD_BYTES = 4096


class UploadParser:
    """Passes the file's bytes to `write`, and keeps the other fields. It may run on a thread."""

    def __init__(self, content_type: str, write: Callable[[bytes], object]) -> None:
        self._write = write
        # The file's field has the file's name.
        self._fields: dict[str, bytearray] = {}
        self._file_field: str | None = None
        self._field = ""
        self._header_name = b""
        self._header_value = b""
        self._disposition = b""
        self._has_ended = False
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise _malformed("its Content-Type has no boundary")
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_part_data,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise _malformed(str(error)) from None

    def feed(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise _malformed(str(error)) from None

    def finish(self, file_field: str) -> dict[str, str]:
        """Return the fields. The one that must be the file has the file's name."""
        if not self._has_ended:
            raise _malformed("it breaks off before its last boundary")
        if self._file_field != file_field:
            message = f"{file_field} must be a file, as from curl's -F {file_field}=@PATH"
            raise RequestError(message, param=file_field)
        return {name: value.decode(errors="replace") for name, value in self._fields.items()}

    def _on_header_name(self, chunk: bytes, start: int, end: int) -> None:
        self._header_name += chunk[start:end]

    def _on_header_value(self, chunk: bytes, start: int, end: int) -> None:
        self._header_value += chunk[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = b""
        self._header_value = b""

    def _on_headers_finished(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        if b"name" not in options:
            raise _malformed("a part has no name")
        self._field = options[b"name"].decode(errors="replace")
        if self._field in self._fields:
            raise _malformed(f"it has {self._field!r:.60} twice")
        if len(self._fields) == _MOST_PARTS:
            raise _malformed(f"it has over {_MOST_PARTS} parts")
        self._fields[self._field] = bytearray(options.get(b"filename", b""))
        if b"filename" in options:
            if self._file_field is not None:
                raise _malformed("it has more than one file")
            self._file_field = self._field

    def _on_part_data(self, chunk: bytes, start: int, end: int) -> None:
        if self._field == self._file_field:
            self._write(chunk[start:end])
            return
        self._fields[self._field] += chunk[start:end]
        if len(self._fields[self._field]) > _FIELD_BYTES:
            raise _malformed(f"{self._field!r:.60} is no file, and has over {_FIELD_BYTES} bytes")

    def _on_end(self) -> None:
        self._has_ended = True


def _malformed(cause: str) -> RequestError:
    return RequestError(f"the form is malformed: {cause:.200}")
