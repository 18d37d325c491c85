"""Nothing that was typed or answered is lost, and each dead end shows a way out."""

import json

from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import (
    ENDLESS,
    answer,
    attach,
    click,
    hold,
    last_turn,
    message_box,
    said,
    say,
    visit,
)
from tests.support.server import CHAT


def test_earlier_pictures_are_left_out_for_a_text_model(page):
    reply = {"choices": [{"delta": {"content": "Red."}, "finish_reason": "stop"}], "model": "sight"}
    events = f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n"
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=events), times=1)
    attach(page, Image.new("RGB", (8, 8), "red"))
    say(page, "Which colour?")
    expect(last_turn(page).locator(".facts")).to_have_text("sight")
    with page.expect_response(lambda each: each.url.endswith(CHAT) and each.ok) as answered:
        say(page, "Thanks.")
    assert said(answered.value.request)[1:] == ["Red.", "Thanks."]
    assert answered.value.headers["x-tidemill-ignored"] == "messages.image"
    expect(last_turn(page)).to_contain_text("Earlier pictures left out")


def test_a_reply_names_its_model_and_can_be_seen_raw(parrot_page):
    say(parrot_page, "**a** `b`")
    expect(last_turn(parrot_page).locator(".facts")).to_contain_text("polly")
    expect(answer(parrot_page)).to_have_text("a b")
    click(parrot_page, "Raw")
    expect(answer(parrot_page)).to_have_text("**a** `b`")


def test_a_double_click_sends_and_escape_stops_from_anywhere(parrot_page):
    page = parrot_page
    message_box(page).fill(ENDLESS)
    page.get_by_role("button", name="Send").dblclick(delay=60)
    expect(answer(page)).to_contain_text("round " * 12)
    page.get_by_label("Seed").press("Escape")
    last_turn(page, "stopped")
    expect(page.locator(".turn")).to_have_count(1)


def test_a_message_stopped_before_its_first_token_is_marked_as_left_out(parrot_page):
    hold(parrot_page)
    say(parrot_page, "unheard")
    parrot_page.keyboard.press("Escape")
    expect(last_turn(parrot_page, "stopped")).to_contain_text("left out of the conversation")
    assert said(say(parrot_page, "next")) == ["next"]


def test_an_answer_stays_until_its_replacement_arrives(parrot_page):
    page = parrot_page
    say(page, "first")
    last_turn(page)
    held = hold(page)
    with page.expect_request(f"**{CHAT}"):
        click(page, "Retry")
    expect(page.locator(".facts")).to_have_text("Reading")
    expect(answer(page)).to_have_text("first")
    held[0].fulfill(status=429, json={"error": {"message": "Too busy."}})
    expect(page.get_by_role("alert")).to_contain_text("the earlier one stays. The server is busy")
    expect(page.get_by_role("alert")).to_contain_text("Too busy.")
    expect(answer(page)).to_have_text("first")


def test_an_edit_keeps_the_earlier_version(parrot_page):
    page = parrot_page
    say(page, "first")
    last_turn(page)
    click(page, "Edit")
    expect(message_box(page)).to_have_value("first")
    assert said(say(page, "second")) == ["second"]
    expect(last_turn(page)).to_contain_text("2 of 2")
    page.reload()
    click(page, "Earlier version")
    assert said(say(page, "third")) == ["first", "first ", "third"]


def test_chats_and_drafts_outlast_a_reload_and_go_only_when_deleted(parrot_page):
    page, chats = parrot_page, parrot_page.locator("#chats li")
    say(page, "<b>tides</b>")
    last_turn(page)
    message_box(page).fill("half a thought")
    click(page, "New chat")
    message_box(page).fill("mills")
    page.reload()
    expect(message_box(page)).to_have_value("mills")
    expect(chats).to_have_count(2)
    click(page, "<b>tides</b>")
    expect(answer(page)).to_have_text("<b>tides</b>")
    expect(message_box(page)).to_have_value("half a thought")
    page.once("dialog", lambda dialog: dialog.accept())
    click(page, "Delete <b>tides</b>")
    page.reload()
    expect(chats.locator("span")).to_have_text(["mills"])


def test_the_conversation_that_an_earlier_release_kept_is_opened(parrot_page):
    reply = {"session": "a", "state": "done", "text": "Twice a day.", "reasoning": "", "tokens": []}
    turns = json.dumps([{"message": {"text": "How often?", "images": []}, "reply": reply}])
    parrot_page.evaluate("turns => sessionStorage.setItem('tidemill.turns', turns)", turns)
    parrot_page.reload()
    assert said(say(parrot_page, "Why?")) == ["How often?", "Twice a day.", "Why?"]


def test_a_message_waits_for_the_list_of_models(parrot_page):
    page = parrot_page
    page.get_by_label("Model").select_option(label="<i>kea</i>")
    held = hold(page, "/v1/models")
    page.reload()
    message_box(page).fill("early")
    with page.expect_request(f"**{CHAT}") as sent:
        page.keyboard.press("Enter")
        held[0].continue_()
    assert sent.value.post_data_json["model"] == "<i>kea</i>"


def test_a_system_prompt_shows_above_the_message_box(parrot_page):
    parrot_page.get_by_text("More settings").click()
    parrot_page.get_by_label("System prompt").fill("Be brief.")
    parrot_page.reload()
    click(parrot_page, "System prompt: Be brief.")
    expect(parrot_page.get_by_label("System prompt")).to_be_focused()


def test_a_refused_length_leads_to_its_setting(browser, tiny_server):
    with visit(browser, tiny_server("unclamped").url) as page:
        page.get_by_label("Model").select_option("unclamped")
        page.get_by_label("Max tokens").fill("60")
        say(page, "tide")
        last_turn(page, "failed")
        click(page, "Change max tokens")
        expect(page.get_by_label("Max tokens")).to_be_focused()


def test_a_full_context_leads_to_what_helps(browser, tiny_server):
    with visit(browser, tiny_server("short").url) as page:
        page.get_by_label("Model").select_option("short")
        page.get_by_label("Max tokens").fill("5")
        say(page, "tide " * 300)
        last_turn(page)
        say(page, "mill " * 300)
        last_turn(page, "failed")
        click(page, "Drop old turns and retry")
        expect(page.locator(".turn").last).to_contain_text("2 old messages left out")
