"""Puts the pages of a chat's PDFs in the place of the files."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from backends.chat.messages.attachment_notes import note_for, users_newest_turn
from backends.chat.messages.files import AttachedFile, file_of, has_files, is_file
from backends.chat.messages.parts import media_parts, refusal
from backends.contract.errors import RequestError, UnavailableError
from backends.contract.messages import ContentPart, Message, parts_of
from backends.contract.request import Chat, GenerationRequest
from backends.pdf.reader import Page, PdfReader


class PdfInliner:
    """Rewrites one chat of a request. Its newest files have the first claim on the limits."""

    def __init__(
        self,
        reader: PdfReader,
        request: GenerationRequest,
        raise_if_cancelled: Callable[[], None],
        *,
        takes_images: bool,
    ) -> None:
        self._reader = reader
        self._limits = reader.limits
        self._scope = request.cache_scope
        self._ignored = request.sender.ignored
        self._raise_if_cancelled = raise_if_cancelled
        self._takes_images = takes_images
        # What the chat has used of the limits so far.
        self._files = 0
        self._text_bytes = 0
        self._images = 0

    def inline(self, chat: Chat) -> Chat:
        """Replace each file by its pages.

        One that cannot be read is refused in the user's newest turn, and elsewhere becomes a note.
        """
        images = (part for part in media_parts(chat.messages, "image") if not is_file(part))
        self._images = sum(1 for _ in images)
        newest = users_newest_turn(chat.messages)
        messages = list(chat.messages)
        for index in reversed(range(len(messages))):
            if has_files([messages[index]]):
                messages[index] = self._message(messages[index], is_newest=index == newest)
        return replace(chat, messages=messages)

    def _message(self, message: Message, *, is_newest: bool) -> Message:
        parts: list[ContentPart] = []
        for part in parts_of(message):
            parts += self._replacement(part, is_newest=is_newest) if is_file(part) else [part]
        return {**message, "content": parts}

    def _replacement(self, part: ContentPart, *, is_newest: bool) -> list[ContentPart]:
        file = file_of(part)
        try:
            return self._read(file, is_newest=is_newest)
        except UnavailableError:
            raise
        except RequestError as error:
            self._raise_if_cancelled()
            if is_newest:
                raise refusal(f"cannot use the {file.description}: {error}") from error
            self._ignored.add("messages.file")
            return [note_for(file.description, str(error))]

    def _read(self, file: AttachedFile, *, is_newest: bool) -> list[ContentPart]:
        if not file.source:
            raise RequestError("it has no data and no URL, and this server keeps no uploads")
        self._files += 1
        if self._files > self._limits.pdfs:
            limit = f"{self._limits.pdfs} (media.pdfs)"
            raise RequestError(f"the request's files exceed the limit of {limit}")
        pdf = self._reader.fetch(file.source, self._scope, self._raise_if_cancelled)
        pages = self._reader.pages(pdf, self._raise_if_cancelled)
        text_bytes = self._text_bytes + sum(len(page.text.encode()) for page in pages)
        self._limits.check_pdf_text(text_bytes)

        wanted = [index for index, page in enumerate(pages) if page.needs_picture]
        room = max(0, self._limits.images - self._images) if self._takes_images else 0
        left_out = wanted[room:]
        if is_newest:
            self._check_mostly_shown(pages, left_out)
        pictures = self._reader.pictures(pdf, wanted[:room], self._raise_if_cancelled)
        if left_out:
            self._ignored.add("messages.file.pages")
        self._text_bytes = text_bytes
        self._images += len(pictures)
        return self._parts(file, pages, pictures)

    def _check_mostly_shown(self, pages: Sequence[Page], left_out: Sequence[int]) -> None:
        """Refuse a scan that the model cannot see, but not a report for its cover."""
        lost = sum(not pages[index].text for index in left_out)
        not_blank = sum(bool(page.text or page.needs_picture) for page in pages)
        if lost > not_blank / 2:
            count = f"{lost} of its {len(pages)} pages"
            raise RequestError(f"there is no text on {count}, and {self._why_no_picture()}")

    def _why_no_picture(self) -> str:
        if self._takes_images:
            return f"the request is at its limit of {self._limits.images} pictures (media.images)"
        return "this model is served for text only"

    def _parts(
        self, file: AttachedFile, pages: Sequence[Page], pictures: Mapping[int, str]
    ) -> list[ContentPart]:
        parts = [_text(f"[Start of the {file.description}]")]
        for index, page in enumerate(pages):
            parts.append(_text(f"[Page {index + 1}]"))
            if page.text:
                parts.append(_text(page.text))
            if index in pictures:
                url = f"data:image/png;base64,{pictures[index]}"
                parts.append(
                    {"type": "image_url", "image_url": {"url": url, "detail": file.detail}}
                )
            elif page.needs_picture:
                parts.append(_text(f"[Picture of this page left out: {self._why_no_picture()}.]"))
        return [*parts, _text(f"[End of the {file.description}]")]


def _text(text: str) -> ContentPart:
    return {"type": "text", "text": text}
