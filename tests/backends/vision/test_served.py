"""SmolVLM-256M-Instruct behind a real server."""

import base64
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.dialects import by_chat, ignored
from tests.support.file_server import file_server
from tests.support.pdfs import pdf_of, pdf_part, scan_of
from tests.support.pictures import (
    SMOL_VLM,
    disc,
    file_of,
    image_part,
    lettering,
    user,
    video_of,
    video_part,
)
from tests.support.server import ASK, CHAT, Server

COLOUR = "What colour is the circle?"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pictures")


@pytest.fixture(scope="module")
def seer(folder):
    with Server(SMOL_VLM, "--allowed-local-media-path", folder) as running:
        yield running


@pytest.fixture(scope="module")
def reference():
    processor = AutoProcessor.from_pretrained(SMOL_VLM)
    model = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)

    def answer(image, question, **tiling):
        message = user({"type": "image"}, question)
        text = processor.apply_chat_template([message], add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt", **tiling)
        length = inputs["input_ids"].shape[1]
        ids = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, length:]
        return length, processor.decode(ids, skip_special_tokens=True)

    return answer


def ask(server, *content, **body):
    settings = {"temperature": 0, "max_tokens": 20, "logprobs": True} | body
    return server.post(CHAT, messages=[user(*content)], **settings)


def said(reply):
    return reply["choices"][0]["message"]["content"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.slow
def test_logprobs_about_a_picture_are_those_of_transformers(seer):
    image = lettering("LOW TIDE", "AT NOON")
    body = {"top_logprobs": 20, "return_tokens_as_token_ids": True}
    reply = ask(seer, image_part(image, detail="low"), "Describe the picture.", **body)
    entries = reply["choices"][0]["logprobs"]["content"]

    def id_of(entry):
        return int(entry["token"].removeprefix("token_id:"))

    processor = AutoProcessor.from_pretrained(SMOL_VLM)
    message = user({"type": "image"}, "Describe the picture.")
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt", do_image_splitting=False)
    written = torch.tensor([[id_of(entry) for entry in entries[:-1]]])
    ids = torch.cat([inputs["input_ids"], written], dim=1)
    model = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    with torch.inference_mode():
        logits = model(input_ids=ids, pixel_values=inputs["pixel_values"]).logits
    expected = logits[0, -len(entries) :].log_softmax(-1)
    errors = [
        abs(alternative["logprob"] - row[id_of(alternative)].item())
        for entry, row in zip(entries, expected, strict=True)
        for alternative in entry["top_logprobs"]
    ]
    assert len(errors) >= 100
    assert max(errors) < 0.05


@pytest.mark.slow
def test_answers_as_transformers_alone_and_among_text(seer, reference):
    cases = [(disc("red"), COLOUR, "red"), (lettering("LOW TIDE"), "What is written?", "low tide")]
    alone = [ask(seer, image_part(image), question) for image, question, _ in cases]
    for reply, (image, question, fact) in zip(alone, cases, strict=True):
        expected = reference(image, question, do_image_splitting=False)
        assert (reply["usage"]["prompt_tokens"], said(reply)) == expected
        assert fact in said(reply).lower()
    story = {"messages": ASK, "temperature": 0, "max_tokens": 16, "logprobs": True}
    undisturbed, rounds = seer.post(CHAT, **story)["choices"], 0
    with ThreadPoolExecutor() as pool:
        # The salt makes the server compute everything anew.
        crowded = [
            pool.submit(ask, seer, image_part(image), question, cache_salt="crowd")
            for image, question, _ in cases
        ]
        while not all(each.done() for each in crowded):
            assert seer.post(CHAT, **story)["choices"] == undisturbed
            rounds += 1
    assert rounds > 1
    assert [each.result()["choices"] for each in crowded] == [each["choices"] for each in alone]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "detail", "tiling"),
    [((1100, 400), "auto", {"size": {"longest_edge": 1024}}), ((640, 130), "high", {})],
)
def test_split_images_as_transformers(seer, reference, size, detail, tiling):
    image = lettering("HIGH WATER AT NOON", size=size)
    reply = ask(seer, image_part(image, detail=detail), "What is written?")
    expected = reference(image, "What is written?", **tiling)
    assert (reply["usage"]["prompt_tokens"], said(reply)) == expected


def test_two_images_share_no_blocks(seer):
    red, blue, again = (
        ask(seer, image_part(disc(colour)), COLOUR, cache_salt="blocks")
        for colour in ("red", "blue", "red")
    )
    assert (cached(red), cached(blue), cached(again) >= 64) == (0, 0, True)
    assert ("red" in said(red), "blue" in said(blue)) == (True, True)
    assert again["choices"] == red["choices"]


@pytest.mark.slow
def test_a_video(seer):
    video = video_part(video_of([disc("green"), lettering("STOP", size=(320, 240))], rate=1))
    assert "green" in said(ask(seer, video, COLOUR)).lower()
    assert "stop" in said(ask(seer, video, "What word appears?")).lower()


def test_a_local_file_through_the_sdk(seer, folder):
    (path := folder / "disc.png").write_bytes(file_of(disc("red")))
    chunks = seer.client.chat.completions.create(
        model=SMOL_VLM,
        messages=[user(image_part(path.as_uri()), COLOUR)],
        temperature=0,
        stream=True,
    )
    assert "red" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_a_typed_placeholder_is_text(seer):
    assert "red" in said(ask(seer, image_part(disc("red")), f"<image> {COLOUR}"))
    assert ask(seer, "<image>")["usage"]["prompt_tokens"] < 20


def test_bad_media_get_400(seer):
    with file_server(file_of(disc("red"))) as site:
        for part, cause in [
            (image_part(f"{site.url}/file"), "not global"),
            (image_part(f"file://{__file__}"), "no readable file"),
            (image_part(file_of(disc("red"))[:400]), "broken"),
            (image_part(bytes((20 << 20) + 1)), "limit of 20971520 bytes"),
            (video_part(b"no video"), "cannot use the video"),
        ]:
            error = seer.refusal(CHAT, messages=[user(part, COLOUR)])
            assert (cause in error["message"], error["param"]) == (True, "messages"), error
        assert not site.seen
    error = seer.refusal("/tokenize", messages=[user(image_part(disc("red")))])
    assert "this route takes text only" in error["message"]
    seer.wait_until_idle()


def test_an_earlier_picture_is_seen_and_an_earlier_file_is_reported(seer):
    document = {"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERg=="}}
    picture = image_part(disc("red"), detail="low")
    earlier = [user(document, picture), {"role": "assistant", "content": "I see."}]
    response = seer.send(CHAT, messages=[*earlier, user(COLOUR)], temperature=0, max_tokens=20)
    assert ignored(response) == {"messages.file"}
    assert "red" in response.json()["choices"][0]["message"]["content"].lower()


@pytest.mark.slow
def test_a_pdfs_scanned_page_is_seen(seer):
    for colour in ("red", "blue"):
        pdf = pdf_part(scan_of(disc(colour)), detail="low")
        assert colour in ask(seer, pdf, COLOUR)["choices"][0]["message"]["content"].lower()
    letter = pdf_part(pdf_of("Dear miller,", lettering("SLUICE 47")), detail="low")
    reply = ask(seer, letter, "What number follows the word SLUICE?")
    assert "47" in reply["choices"][0]["message"]["content"]


def test_a_text_model_refuses_media(server):
    for part in (image_part(disc("red")), video_part(b"")):
        assert "served for text only" in server.refusal(CHAT, messages=[user(part)])["message"]


def test_the_server_starts_without_the_extras():
    extras = "{'PIL', 'av', 'rapidocr', 'cv2', 'onnxruntime'}"
    program = (
        "import sys, gateway.server.gateway, backends.local.model; print(set(sys.modules) & %s)"
    )
    assert subprocess.check_output([sys.executable, "-c", program % extras]) == b"set()\n"


def test_every_api_shows_the_model_the_same_image(seer):
    data = base64.b64encode(file_of(disc("red"))).decode()
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    text, length = by_chat(seer, [user(part, COLOUR)])
    question = {"type": "input_text", "text": COLOUR}
    response = seer.post(
        "/v1/responses", input=[user(part, question)], temperature=0, max_output_tokens=12
    )
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    message = seer.post(
        "/v1/messages", messages=[user(block, COLOUR)], temperature=0, max_tokens=12
    )
    options = {"temperature": 0, "num_predict": 12}
    generated = seer.post(
        "/api/generate", prompt=COLOUR, images=[data], options=options, stream=False
    )
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text
    assert (generated["response"], generated["prompt_eval_count"]) == (text, length)
    counted = seer.post("/v1/messages/count_tokens", messages=[user(block, COLOUR)])
    assert counted == {"input_tokens": length}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block]}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look"}]}
    seen = seer.post("/v1/messages", messages=[user(COLOUR), call, user(result)], max_tokens=1)
    assert seen["usage"]["input_tokens"] + seen["usage"]["cache_read_input_tokens"] > length
