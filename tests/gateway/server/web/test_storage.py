"""What the browser stores: pictures once, and an earlier release's chats whole."""

import json
import random
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import (
    another_tab,
    answer,
    attach,
    click,
    delete_chat,
    message_box,
    said,
    talk,
)

# All of localStorage, as the page of commit e51e1cb left it after two chats.
VERSION_1 = json.loads(Path(__file__).with_name("storage_version_1.json").read_text())
FILL_STORAGE = """() => {
    let filler = "";
    for (let size = 1 << 23; size; size >>= 1) {
        try {
            localStorage.filler = filler + "x".repeat(size);
            filler = localStorage.filler;
        } catch {}
    }
}"""


def stored(page):
    return page.evaluate("({ ...localStorage })")


def load(page, storage):
    page.evaluate("storage => Object.assign(localStorage, storage)", storage)
    page.reload()


def expect_the_chat_with_pictures(page):
    click(page, "colour")
    expect(page.locator(".question")).to_have_text(["colour", "how"])
    expect(page.locator(".answer")).to_have_text(["Seen.", "Seen."])
    expect(page.locator(".versions")).to_contain_text(["2 of 3", "2 of 2"])
    expect(page.get_by_role("img", name="picture.png")).to_have_js_property("naturalWidth", 8)
    expect(page.get_by_role("img", name="draft.png")).to_have_js_property("naturalWidth", 4)
    expect(message_box(page)).to_have_value("half a thought")


def test_a_photo_is_stored_once_however_often_it_is_retried(tab):
    tab.get_by_label("Model").select_option("sight")
    # Fifteen copies of it do not fit.
    attach(tab, Image.frombytes("RGB", (350, 350), random.Random(0).randbytes(350 * 350 * 3)))
    url = said(talk(tab, "colour"))[0][0]["image_url"]["url"]
    for count in range(2, 17):
        tab.get_by_role("button", name="Retry").dispatch_event("click")
        expect(tab.locator("[data-state=done] .versions")).to_contain_text(f"{count} of {count}")
    talk(tab, "later")
    tab.reload()
    expect(tab.locator(".question")).to_have_text(["colour", "later"])
    assert "".join(stored(tab).values()).count(url) == 1


@pytest.mark.slow
def test_full_storage_is_reported_until_there_is_room(tab):
    talk(tab, "old " * 19 + "chat" + " words" * 300)
    click(tab, "New chat")
    tab.evaluate(FILL_STORAGE)
    talk(tab, "tides")
    expect(tab.get_by_role("alert")).to_contain_text("cannot store")
    delete_chat(tab, "old " * 19 + "chat")
    expect(tab.get_by_role("alert")).to_have_count(0)
    tab.reload()
    expect(answer(tab)).to_have_text("Fine.")


def test_chats_of_version_1_open_whole(tab):
    load(tab, VERSION_1)
    tab.get_by_text("More settings").click()
    tab.get_by_label("System prompt").fill("Be long.")
    tab.reload()
    expect_the_chat_with_pictures(tab)
    assert stored(tab).items() >= VERSION_1.items()

    click(tab.locator(".turn").last, "Earlier version")
    # Its upstream gives no logprobs.
    tab.get_by_label("Colour tokens").uncheck()
    request = talk(tab, "so")
    assert request.post_data_json["model"] == "sight"
    system, first, *rest, _ = said(request)
    assert (system, first[1]["text"], rest) == ("Be brief.", "colour", ["Seen.", "why", "Seen."])
    tab.reload()
    click(tab.locator(".turn").first, "Later version")
    expect(tab.locator(".question")).to_have_text(["shade"])

    click(tab, "tides")
    expect(tab.locator(".turn > div > .tokens")).to_have_text("The tide<|im_end|>")
    expect(message_box(tab)).to_have_value("half an edit")
    assert said(talk(tab, "mills")) == ["Be brief.", "mills"]
    expect(tab.locator(".versions")).to_contain_text("2 of 2")


def test_two_tabs_can_upgrade_one_chat(tab):
    load(tab, VERSION_1)
    second = another_tab(tab)
    for each in (tab, second):
        click(each, "colour")
    tab.get_by_label("Seed").fill("7")
    second.get_by_label("Top p").fill("0.5")
    expect(second.get_by_label("Seed")).to_have_value("7")
    expect(tab.get_by_label("Top p")).to_have_value("0.5")
    second.reload()
    expect_the_chat_with_pictures(second)


def test_an_upgrade_that_cannot_be_written_leaves_the_old_record(tab):
    load(tab, VERSION_1)
    click(tab, "colour")
    tab.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('interrupted') } }")
    message_box(tab).fill("lost")
    expect(tab.get_by_role("alert")).to_contain_text("cannot store")
    tab.reload()
    assert stored(tab) == VERSION_1
    expect_the_chat_with_pictures(tab)


@pytest.mark.slow
def test_copies_of_a_picture_in_version_1_give_way_when_storage_is_full(tab):
    large = "data:image/png;padding=" + "x" * 10_000 + ";"
    load(tab, {key: text.replace("data:image/png;", large) for key, text in VERSION_1.items()})
    tab.evaluate(FILL_STORAGE)
    talk(tab, "mills")
    tab.reload()
    expect(tab.locator(".question")).to_have_text(["mills"])
    expect_the_chat_with_pictures(tab)


@pytest.mark.slow
def test_records_that_cannot_be_read_are_left_alone(tab):
    unreadable = {"tidemill.chat.a": '{"version":3}', "tidemill.chat.b": '{"version":1}'}
    load(tab, unreadable)
    talk(tab, "tides")
    expect(tab.locator("#chats span")).to_have_text(["tides"])
    assert stored(tab).items() >= unreadable.items()
