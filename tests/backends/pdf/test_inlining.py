"""PDFs to a tiny model that sees, through the Python API."""

import pytest

from backends.vision.limits import MediaLimits
from tests.support.pdfs import pdf_of, pdf_part, scan_of
from tests.support.pictures import disc, image_part, user
from tests.support.qwen_vl import write_qwen_vl
from tidemill import Engine, RequestError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine(tmp_path_factory, smol_tokenizer):
    folder = tmp_path_factory.mktemp("seer")
    write_qwen_vl(folder, smol_tokenizer)
    with Engine(folder, kv_cache_memory="32MiB", media=MediaLimits(images=2)) as opened:
        yield opened


def prompt_of(engine, tokenizer, *messages):
    scoring = {"return_logprob": True, "logprob_start_len": 0}
    reply = engine.chat(list(messages), {"max_new_tokens": 1, "temperature": 0}, **scoring)
    ids = [token for _, token, _ in reply["meta_info"]["input_token_logprobs"]]
    return tokenizer.decode([token for token in ids if token < len(tokenizer)])


def test_the_newest_scans_get_the_room_that_the_pictures_leave(engine, smol_tokenizer):
    older = user(pdf_part(scan_of(disc("red")), "older.pdf"), image_part(disc("green")))
    newer = user(pdf_part(pdf_of("Ebb", disc("blue")), "newer.pdf", detail="low"))
    before, _, after = prompt_of(engine, smol_tokenizer, older, newer).partition("newer.pdf")
    assert "left out: the request is at its limit of 2 pictures (media.images)" in before
    assert "[Page 1]\nEbb\n[Page 2]" in after
    assert "left out" not in after


def test_a_scan_far_beyond_the_limit_on_pictures_is_refused(engine, smol_tokenizer):
    scan = pdf_part(scan_of(*[disc("red")] * 5))
    with pytest.raises(RequestError, match=r"no text on 3 of its 5 pages.*media\.images"):
        prompt_of(engine, smol_tokenizer, user(scan))
