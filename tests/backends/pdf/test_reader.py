"""What is read of files that real programs wrote, and what that costs."""

import base64
import contextlib
import io
import subprocess
import sys
import zlib
from unittest import mock

import pytest
from PIL import Image

from backends.contract.errors import RequestError
from backends.isolation.forker import Forker
from backends.local.prompts import never_cancelled
from backends.pdf.reader import Page, PdfReader
from backends.vision.limits import MediaLimits
from tests.support.browser import chromium
from tests.support.pdfs import base64_of, pdf_of, scan_of, stored
from tests.support.pictures import disc


def reading(**limits):
    return contextlib.closing(PdfReader(MediaLimits(**limits), None))


@pytest.fixture(scope="module")
def reader():
    with reading() as opened:
        yield opened


def pages_of(reader, data, scope=b"", raise_if_cancelled=never_cancelled):
    return reader.pages(reader.fetch(base64_of(data), scope, never_cancelled), raise_if_cancelled)


def test_scans_are_told_from_text_and_from_blank_pages(reader):
    caption = "The mill, as it stood before the great flood. " * 2
    pdf = pdf_of(
        "High water\nis at 16:20.",
        "",
        disc("red"),
        (disc("red"), "Scanned at 300 dpi"),
        (disc("red"), f"{caption}\n{caption}"),
    )
    pages = pages_of(reader, pdf)
    assert pages[:4] == [
        Page("High water\nis at 16:20.", needs_picture=False),
        Page("", needs_picture=False),
        Page("", needs_picture=True),
        Page("Scanned at 300 dpi", needs_picture=True),
    ]
    assert not pages[4].needs_picture


def test_a_drawing_with_a_page_number_needs_a_picture_and_a_title_with_a_rule_does_not(reader):
    pages = pages_of(reader, pdf_of(([*range(1, 20)], "3"), ([1], "Tides")))
    assert pages == [Page("3", needs_picture=True), Page("Tides", needs_picture=False)]


def test_a_page_is_drawn_in_its_colours_and_its_shape(reader):
    scan = scan_of(disc("red"), disc("blue", (200, 400)))
    file = reader.fetch(base64_of(scan), b"", never_cancelled)
    [(index, png)] = reader.pictures(file, [1], never_cancelled).items()
    with Image.open(io.BytesIO(base64.b64decode(png))) as picture:
        assert (index, picture.size) == (1, (768, 1536))
        assert picture.getpixel((384, 768)) == pytest.approx((0, 0, 255), abs=3)


def test_a_forms_values_and_comments_are_read(reader):
    [page] = pages_of(reader, stored("form"))
    assert page.text.splitlines() == [
        "Mooring permit",
        "[Field Skipper: Ada Miller]",
        "[Field insured: Yes]",
        "[Field quay: south]",
        "[Comment: Fee still due]",
    ]


def test_an_encrypted_file_that_opens_without_a_password_is_read(reader):
    assert pages_of(reader, stored("no_copying"))[0].text == "High water is at 16:20."


def test_a_bad_file_is_refused_with_its_cause(reader):
    whole = pdf_of("High water")
    for data, cause in [
        (stored("password"), "it needs a password"),
        (whole[: len(whole) // 2], "it is broken"),
        (b"%PDF-1.7", "it is broken"),
        (b"High water", "it is no PDF"),
    ]:
        with pytest.raises(RequestError, match=cause):
            pages_of(reader, data)


def test_each_limit_admits_its_value_and_is_named_beyond_it():
    pdf = pdf_of("ebb", "flood")
    with reading(pdf_pages=2, pdf_text_bytes=8, pdf_bytes=len(pdf) + 999) as reader:
        assert len(pages_of(reader, pdf)) == 2
        for data, key in [
            (pdf_of("", "", ""), "pdf_pages"),
            (pdf_of("ebb", "floods"), "pdf_text_bytes"),
            (pdf + bytes(1000), "pdf_bytes"),
        ]:
            with pytest.raises(RequestError, match=f"media.{key}"):
                pages_of(reader, data)


def test_a_small_file_of_endless_drawing_ends_at_the_time_limit():
    drawing = zlib.compress(b"0 0 m 600 800 l S\n" * 500_000)
    pdf = (
        b"%%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/Contents 4 0 R>>endobj\n"
        b"4 0 obj<</Filter/FlateDecode/Length %d>>stream\n%s\nendstream endobj\n"
        b"trailer<</Root 1 0 R>>" % (len(drawing), drawing)
    )
    with reading(pdf_seconds=0.05) as reader, pytest.raises(RequestError, match="pdf_seconds"):
        pages_of(reader, pdf)


def test_a_file_is_read_once_for_each_client_even_if_it_is_refused(reader):
    with mock.patch.object(Forker, "fork", autospec=True, side_effect=Forker.fork) as fork:
        for scope in (b"one", b"one", b"other"):
            assert pages_of(reader, stored("no_copying"), scope)[0].text
            with pytest.raises(RequestError, match="password"):
                pages_of(reader, stored("password"), scope)
    assert fork.call_count == 4


def test_a_cancelled_reading_is_not_held_against_the_file(reader):
    def has_left(*_):
        raise RequestError("the request was cancelled")

    pdf = pdf_of("Slack water")
    leaving = mock.patch("backends.isolation.forker.Child.ask", has_left)
    with leaving, pytest.raises(RequestError, match="cancelled"):
        pages_of(reader, pdf, raise_if_cancelled=has_left)
    assert pages_of(reader, pdf)[0].text == "Slack water"


@pytest.mark.slow
def test_reading_needs_no_extra_and_loads_no_pdfium_into_the_server(tmp_path):
    for name in ("PIL", "av"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from backends.pdf.inlining import PdfReader
from backends.vision.limits import MediaLimits
reader = PdfReader(MediaLimits(pdf_cache_bytes=0), None)
pages = reader.pages(reader.fetch(input(), b"", lambda: None), lambda: None)
reader.close()
print([(page.text, page.needs_picture) for page in pages], "pypdfium2" in sys.modules)
"""
    pdf = base64_of(pdf_of("ebb", "", disc("red")))
    printed = subprocess.check_output([sys.executable, "-c", script], input=pdf, text=True)
    assert printed == "[('ebb', False), ('', False), ('', True)] False\n"


@pytest.mark.slow
def test_a_web_page_that_chromium_printed(reader):
    pages = [
        "<h1>Marées</h1><p>Прилив: the first office, at 5 € a day.</p>"
        "<table><tr><td>Brest<td>16:20<tr><td>Dover<td>11:05</table>",
        "<p style='width: 4em'>tide-powered</p>",
        "<svg><circle cx=60 cy=60 r=50 /></svg>",
    ]
    with chromium() as browser:
        tab = browser.new_page()
        tab.set_content("".join(f"<div style='break-after: page'>{each}</div>" for each in pages))
        pdf = tab.pdf()
    text = "Marées\nПрилив: the first office, at 5 € a day.\nBrest 16:20\nDover 11:05"
    assert pages_of(reader, pdf) == [
        Page(text, needs_picture=False),
        Page("tide-\npowered", needs_picture=False),
        Page("", needs_picture=True),
    ]
