"""All use of PDFium. Only a `Forker`'s child imports this, since a file can crash the library."""

from __future__ import annotations

import base64
import ctypes
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from backends.contract.errors import RequestError
from backends.vision.limits import MediaLimits

# About 130 dots per inch on A4, at which small print is legible.
_LONGER_SIDE = 1536
_THUMBNAIL_SIDE = 256
# A scan may have this much text all the same, such as a page number or the scanner's stamp.
_STAMP_CHARACTERS = 100
# Rules and frames around such text. More lines and shapes are a drawing.
_DECORATING_PATHS = 8
# What PDFium puts for a hyphen and the line break after it.
_HYPHEN_AT_BREAK = "\x02"
# Control and private codes, which is what a font with no map to Unicode often yields.
_NO_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
_CAUSES = {
    raw.FPDF_ERR_PASSWORD: "it needs a password",
    raw.FPDF_ERR_SECURITY: "it is encrypted in a way that is not supported",
}


def prepare(limits: MediaLimits) -> Callable[[tuple[bytes, Sequence[int]]], bytes]:
    """Return the function that a `Forker`'s child answers with."""
    return partial(_answer, limits)


def _answer(limits: MediaLimits, question: tuple[bytes, Sequence[int]]) -> bytes:
    """Answer in JSON with the pictures of the given pages or, if none is given, all pages' text."""
    data, to_draw = question
    try:
        document = pdfium.PdfDocument(data)
        document.init_forms()
        if to_draw:
            return json.dumps([_picture(document[index]) for index in to_draw]).encode()
        return json.dumps(list(_pages(document, limits)), ensure_ascii=False).encode()
    except pdfium.PdfiumError as error:
        raise RequestError(_CAUSES.get(error.err_code, "it is broken")) from None


def _pages(document: Any, limits: MediaLimits) -> Iterator[tuple[str, bool]]:
    """Yield each page's text, and whether it takes a picture to show what the page has."""
    if len(document) > limits.pdf_pages:
        limit = f"{limits.pdf_pages} (media.pdf_pages)"
        raise RequestError(f"its {len(document)} pages exceed the limit of {limit}")
    size = 0
    for page in document:
        printed = _printed_text(page)
        text = "\n".join(filter(None, [printed, *_annotations(page)]))
        size += len(text.encode())
        limits.check_pdf_text(size)
        yield text, _needs_picture(page, printed)
        page.close()


def _printed_text(page: Any) -> str:
    """Return the text within a page's edges, or nothing if most of it has no known letters."""
    extracted = page.get_textpage().get_text_bounded()
    extracted = extracted.replace("\r\n", "\n").replace(_HYPHEN_AT_BREAK, "-\n")
    text, unknown = _NO_TEXT.subn("", extracted)
    known = sum(map(len, text.split()))
    return text.strip() if known > unknown else ""


def _annotations(page: Any) -> list[str]:
    """Return a line for each form field that has a value, and for each comment."""
    lines = []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        lines.append(_annotation_line(annotation, page.formenv))
        raw.FPDFPage_CloseAnnot(annotation)
    # Each button of a group has the group's value.
    return list(dict.fromkeys(lines))


def _annotation_line(annotation: Any, form: Any) -> str:
    if raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
        return ""
    subtype = raw.FPDFAnnot_GetSubtype(annotation)
    if subtype in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
        return ""
    if subtype != raw.FPDF_ANNOT_WIDGET:
        comment = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        return f"[Comment: {comment}]" if comment else ""
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
    # The label is for people, while the name may be such as "f1_07[0]".
    label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
    name = label or _string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
    return f"[Field {name}: {value}]" if value else ""


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """Call one of PDFium's functions that fill a buffer with UTF-16."""
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    getter(*arguments, buffer, size)
    text = bytes(buffer).decode("utf-16-le", errors="ignore")
    return _NO_TEXT.sub("", "\n".join(text.splitlines())).strip()


def _needs_picture(page: Any, text: str) -> bool:
    """Tell whether a page is a scan or a drawing, or has no text and yet is not blank."""
    if len(text) > _STAMP_CHARACTERS:
        return False
    images = list(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    if text:
        width, height = page.get_size()
        is_scan = bool(sum(map(_area, images)) > width * height / 2)
        paths = sum(1 for _ in page.get_objects([raw.FPDF_PAGEOBJ_PATH]))
        return is_scan or paths > _DECORATING_PATHS
    if images:
        return True
    thumbnail = page.render(_THUMBNAIL_SIDE / max(page.get_size()), grayscale=True)
    return len(set(bytes(thumbnail.buffer))) > 1


def _area(image: Any) -> float:
    """Return an image's area on the page, which the forms around it scale."""
    area = 1.0
    while image is not None:
        matrix = image.get_matrix()
        area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
        image = image.container
    return area


def _picture(page: Any) -> str:
    """Draw a page, as a PNG file in base64. This needs Pillow, as a model that sees does."""
    image = page.render(_LONGER_SIDE / max(page.get_size())).to_pil()
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    page.close()
    return base64.b64encode(file.getvalue()).decode()
