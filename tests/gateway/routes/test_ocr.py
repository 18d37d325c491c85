import numpy as np
import psutil
import pytest
from PIL import Image, ImageOps

from tests.support.file_server import file_server
from tests.support.pictures import data_url, file_of, lettering
from tests.support.server import Server, wait_until

OCR = "/v1/ocr"
LINES = ["The tide turns at 18:45", "Flour costs 7 shillings"]
PAGE = file_of(lettering(*LINES))


def serve(folder, model, media):
    config = folder / "config.toml"
    config.write_text(f'[[backends]]\nmodel = "{model}"\nlazy = true\n[backends.media]\n{media}\n')
    return Server("--config", config)


@pytest.fixture(scope="module")
def reader(tmp_path_factory, tiny_chat):
    media = 'allowed_networks = ["127.0.0.1/32"]\nimage_bytes = 500000\nocr_seconds = 120'
    with serve(tmp_path_factory.mktemp("ocr"), tiny_chat, media) as running:
        yield running


def upload(server, data, **fields):
    return server.http.post(OCR, files={"file": ("page.png", data)}, data=fields)


def children(server):
    """The processes that the server's zygote has forked."""
    zygotes = psutil.Process(server.process.pid).children()
    forked = [child for zygote in zygotes for child in zygote.children()]
    return [child for child in forked if child.status() != psutil.STATUS_ZOMBIE]


def test_rendered_lines_are_read_and_never_logged(reader):
    reply = upload(reader, PAGE).json()
    assert [line["text"] for line in reply["lines"]] == LINES
    assert (reply["text"], reply["width"], reply["height"]) == ("\n".join(LINES), 640, 200)
    for index, line in enumerate(reply["lines"]):
        assert 0.9 < line["confidence"] <= 1
        assert len(line["box"]) == 4
        assert line["box"][0] == pytest.approx([30, 36 + 80 * index], abs=12)
    wait_until(lambda: OCR in reader.log)
    assert "shillings" not in reader.log


def test_each_way_of_sending_an_image(reader):
    with file_server(PAGE) as site:
        replies = [
            reader.post(OCR, image_url=data_url(PAGE)),
            reader.post(OCR, image_url={"url": f"{site.url}/file"}),
            reader.http.post(OCR, files={"image_url": (None, f"{site.url}/file")}).json(),
            reader.http.post(OCR, content=PAGE, headers={"content-type": "image/png"}).json(),
        ]
    assert [reply["text"] for reply in replies] == ["\n".join(LINES)] * 4


@pytest.mark.slow
def test_boxes_are_in_the_pixels_of_a_large_image(reader):
    page = Image.new("RGB", (4000, 100), "white")
    page.paste(lettering(LINES[0]), (3000, 0))
    [line] = upload(reader, file_of(page)).json()["lines"]
    assert line["text"] == LINES[0]
    ink = np.reshape(ImageOps.invert(page).getbbox(), (2, 2))
    assert np.mean(line["box"], axis=0) == pytest.approx(ink.mean(axis=0), abs=8)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 1), (1, 5000)])
def test_an_empty_page_has_no_lines(reader, size):
    assert upload(reader, file_of(Image.new("L", size, 255))).json()["lines"] == []


def test_bad_requests_name_their_cause(reader):
    form = {"content-type": "multipart/form-data; boundary=x"}
    for response, cause in [
        (upload(reader, PAGE[:300]), "broken"),
        (upload(reader, b""), "broken"),
        (upload(reader, bytes(500001)), "limit of 500000 bytes"),
        (upload(reader, PAGE, image_url="AAAA"), "either"),
        (upload(reader, PAGE, language="de"), "language is not supported"),
        (reader.http.post(OCR, content=b"nonsense", headers=form), "form"),
        (reader.send(OCR), "image_url"),
        (reader.send(OCR, image_url="file:///page.png"), "--allowed-local-media-path"),
    ]:
        assert response.status_code == 400, cause
        assert cause in response.json()["error"]["message"]


@pytest.mark.slow
def test_a_client_that_leaves_stops_the_work_and_its_answer_reaches_nobody(reader):
    upload(reader, PAGE)
    [child] = children(reader)
    idle_seconds = child.cpu_times().user
    full_page = file_of(lettering(*LINES * 12, size=(640, 2000)))
    with reader.open_socket(OCR, image_url=data_url(full_page)):
        wait_until(lambda: child.cpu_times().user > idle_seconds + 0.1)
    wait_until(lambda: not child.is_running())
    assert upload(reader, file_of(lettering("Low water"))).json()["text"] == "Low water"


@pytest.mark.slow
def test_a_child_that_is_lost_is_replaced(reader):
    upload(reader, PAGE)
    [child] = children(reader)
    child.kill()
    wait_until(lambda: not children(reader))
    assert upload(reader, PAGE).json()["text"] == "\n".join(LINES)


def test_the_time_limit_stops_the_work(tmp_path, tiny_chat):
    with serve(tmp_path, tiny_chat, "ocr_seconds = 0.01") as hasty:
        for _ in range(2):
            error = hasty.refusal(OCR, 504, image_url=data_url(PAGE))
            assert "limit of 0.01 seconds" in error["message"]
        wait_until(lambda: not children(hasty))
