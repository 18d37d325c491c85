"""Chats and tabs leave each other's replies, settings and deletions alone."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    another_tab,
    click,
    delete_chat,
    hold,
    last_turn,
    message_box,
    retry,
    say,
    talk,
)


def set_system_prompt(page, text):
    page.locator("#settings details").evaluate("details => details.open = true")
    page.get_by_label("System prompt").fill(text)


def stored_keys(page):
    return page.evaluate("Object.keys(localStorage)")


def test_a_reply_goes_on_while_another_chat_is_open(tab, script):
    with script.held():
        say(tab, "tides")
        click(tab, "New chat")
        tab.get_by_label("Model").select_option("sight")
        talk(tab, "mills")
        # It is taken up again although its chat is not the open one.
        with tab.expect_request("**/v1/streams/*"):
            tab.reload()
    click(tab, "tides")
    expect(last_turn(tab).locator(".answer")).to_have_text("Fine.")


def test_a_reply_goes_on_when_a_second_tab_leaves_its_chat(tab, script):
    second = another_tab(tab)
    with script.held():
        say(tab, "tides")
        click(second, "tides")
        expect(second.get_by_role("button", name="Stop")).to_be_visible()
        message_box(second).fill("typed meanwhile")
        click(second, "New chat")
    expect(last_turn(tab).locator(".answer")).to_have_text("Fine.")
    expect(message_box(tab)).to_have_value("typed meanwhile")
    click(second, "tides")
    expect(last_turn(second).locator(".answer")).to_have_text("Fine.")


@pytest.mark.slow
def test_a_second_tab_waits_for_a_request_that_is_on_its_way(tab):
    talk(tab, "tides")
    second = another_tab(tab)
    click(second, "tides")
    held = hold(tab)
    with second.expect_response(lambda reply: "/streams/" in reply.url and reply.status == 404):
        retry(tab)
    expect(second.locator(".facts")).to_have_text("Reconnecting")
    held[0].continue_()
    for each in (tab, second):
        expect(last_turn(each)).to_contain_text("2 of 2")


def test_a_chat_keeps_its_own_model_and_settings(tab):
    set_system_prompt(tab, "Be brief.")
    talk(tab, "tides")
    click(tab, "New chat")
    expect(tab.get_by_label("System prompt")).to_have_value("Be brief.")
    tab.get_by_label("Model").select_option("sight")
    set_system_prompt(tab, "Be long.")
    tab.get_by_label("Seed").fill("7")
    talk(tab, "mills")
    tab.reload()

    click(tab, "tides")
    body = talk(tab, "why").post_data_json
    assert (body["model"], body["messages"][0]["content"]) == ("scripted", "Be brief.")
    assert "seed" not in body
    click(tab, "mills")
    body = talk(tab, "why").post_data_json
    assert (body["model"], body["messages"][0]["content"], body["seed"]) == ("sight", "Be long.", 7)


def test_a_deleted_chat_stays_deleted(tab):
    talk(tab, "tides")
    second = another_tab(tab)
    click(second, "tides")
    delete_chat(tab, "tides")
    expect(second.locator(".turn")).to_have_count(0)
    message_box(second).fill("mills")
    second.reload()
    for each in (tab, second):
        expect(each.locator("#chats span")).to_have_text(["mills"])


@pytest.mark.slow
def test_deleting_a_chat_in_another_tab_ends_its_reply(tab, script):
    second = another_tab(tab)
    with script.held():
        say(tab, "tides")
        with tab.expect_request("**/v1/cancel/*"):
            delete_chat(second, "tides")
    tab.reload()
    assert stored_keys(tab) == []


def test_tabs_keep_each_others_settings(tab):
    talk(tab, "tides")
    second = another_tab(tab)
    click(second, "tides")
    tab.get_by_label("Seed").fill("7")
    second.get_by_label("Temperature").fill("0.5")
    expect(second.get_by_label("Seed")).to_have_value("7")
    expect(tab.get_by_label("Temperature")).to_have_value("0.5")
    click(tab, "New chat")
    body = talk(tab, "mills").post_data_json
    assert (body["seed"], body["temperature"]) == (7, 0.5)


@pytest.mark.slow
def test_a_tab_whose_write_was_overwritten_writes_again(tab):
    talk(tab, "one")
    before = tab.evaluate("({ ...localStorage })")
    talk(tab, "two")
    second = another_tab(tab)
    second.goto(f"{tab.url}health")
    second.evaluate("stale => Object.assign(localStorage, stale)", before)
    second.goto(tab.url)
    click(second, "one")
    expect(second.locator(".question")).to_have_text(["one", "two"])
