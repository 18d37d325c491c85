"""Errors say what happened, offer what helps, and go when their cause does."""

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.gateway.server.web.upstream import REFUSAL
from tests.support.browser import (
    KEY,
    attach,
    click,
    enter_key,
    last_turn,
    message_box,
    retry,
    said,
    say,
    talk,
    visit,
)
from tests.support.server import CHAT

PHONE = {"width": 320, "height": 600}


def test_pictures_can_be_left_out_for_an_upstream_that_refuses_them(tab):
    tab.get_by_label("Model").select_option("sight")
    attach(tab, Image.new("RGB", (8, 8), "red"))
    picture = said(talk(tab, "colour"))[0]
    tab.get_by_label("Model").select_option("blind")
    say(tab, "why")
    expect(last_turn(tab, "failed").get_by_role("alert")).to_contain_text(REFUSAL)

    request = retry(tab, name="Leave earlier pictures out and retry")
    assert said(request) == ["colour", "Seen.", "why"]
    expect(last_turn(tab)).to_contain_text("Earlier pictures left out")
    expect(tab.get_by_role("alert")).to_have_count(0)
    assert said(talk(tab, "so"))[0] == "colour"
    tab.get_by_label("Model").select_option("sight")
    assert said(talk(tab, "again"))[0] == picture


@pytest.mark.slow
def test_a_chat_whose_model_is_gone_asks_for_another(tab):
    talk(tab, "tides")
    tab.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "sight"}]}))
    gone = {"error": {"message": "no such model", "code": "model_not_found"}}
    tab.route(f"**{CHAT}", lambda route: route.fulfill(status=404, json=gone), times=1)
    tab.reload()
    assert say(tab, "why").post_data_json["model"] == "scripted"
    expect(last_turn(tab, "failed")).to_contain_text("The server does not offer this model")
    expect(tab.locator("option:checked")).to_have_text("scripted (not on this server)")
    click(tab, "Choose a model")
    expect(tab.get_by_label("Model")).to_be_focused()


@pytest.mark.slow
def test_a_proxys_error_page_is_put_into_words(tab):
    tab.route(f"**{CHAT}", lambda route: route.fulfill(status=504, body="<html>"), times=1)
    say(tab, "tides")
    expect(tab.get_by_role("alert")).to_contain_text("The model took too long to answer")
    retry(tab)
    last_turn(tab)
    expect(tab.get_by_role("alert")).to_have_count(0)


def test_a_lost_server_shows_on_a_phone_until_it_is_back(tab):
    tab.set_viewport_size(PHONE)
    tab.context.set_offline(True)
    expect(tab.get_by_role("alert")).to_have_text("The server does not answer.")
    expect(tab.get_by_role("alert")).to_be_in_viewport(ratio=1)
    tab.context.set_offline(False)
    expect(tab.get_by_role("alert")).to_have_count(0)


@pytest.mark.slow
def test_a_failed_model_shows_its_reason_until_another_is_chosen(tab):
    models = {name: {"status": "ready"} for name in ("sight", "blind")}
    models["scripted"] = {"status": "failed", "error": "out of memory"}
    tab.route("**/health", lambda route: route.fulfill(json={"models": models}))
    expect(tab.get_by_role("alert")).to_have_text("The model scripted does not work. out of memory")
    tab.get_by_label("Model").select_option("sight")
    expect(tab.get_by_role("alert")).to_have_count(0)


def test_the_need_for_a_key_shows_beside_its_field_on_a_phone(browser, parrots):
    with visit(browser, parrots.url, viewport=PHONE) as page:
        message_box(page).fill("hello")
        click(page, "Send")
        expect(page.get_by_label("API key")).to_be_focused()
        expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
        enter_key(page, KEY)
        expect(page.get_by_role("status")).to_have_text("Ready")
        expect(page.get_by_role("alert")).to_have_count(0)
