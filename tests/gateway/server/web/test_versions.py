"""Any turn can be edited and retried, and what followed it stays with its version."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    click,
    last_turn,
    message_box,
    retry,
    said,
    say,
    talk,
)


def edit(page, turn, text):
    click(page.locator(".turn").nth(turn), "Edit")
    return talk(page, text)


def test_follow_ups_stay_with_their_version(tab, script):
    script.says("On tides.", when={"mills": "On mills."})
    talk(tab, "tides")
    assert said(edit(tab, 0, "mills")) == ["mills"]
    talk(tab, "more")
    click(tab, "Earlier version")
    expect(tab.locator(".question")).to_have_text(["tides"])
    assert said(talk(tab, "why")) == ["tides", "On tides.", "why"]
    tab.reload()
    click(tab, "Later version")
    assert said(talk(tab, "so")) == ["mills", "On mills.", "more", "On mills.", "so"]


def test_an_earlier_turn_can_be_edited_and_retried(tab):
    for text in ("one", "two", "three"):
        talk(tab, text)
    assert said(edit(tab, 1, "deux")) == ["one", "Fine.", "deux"]
    expect(tab.locator(".question")).to_have_text(["one", "deux"])
    assert said(retry(tab, 0)) == ["one"]
    expect(last_turn(tab)).to_contain_text("2 of 2")
    click(tab, "Earlier version")
    click(tab.locator(".turn").nth(1), "Earlier version")
    expect(tab.locator(".question")).to_have_text(["one", "two", "three"])


def test_a_draft_returns_after_an_edit(tab):
    talk(tab, "sent")
    message_box(tab).fill("draft")
    click(tab, "Edit")
    expect(message_box(tab)).to_have_value("sent")
    click(tab, "Cancel")
    expect(message_box(tab)).to_have_value("draft")

    click(tab, "Edit")
    message_box(tab).fill("half an edit")
    tab.reload()
    expect(message_box(tab)).to_have_value("half an edit")
    tab.keyboard.press("Escape")
    expect(message_box(tab)).to_have_value("draft")

    assert said(edit(tab, 0, "edited")) == ["edited"]
    expect(message_box(tab)).to_have_value("draft")


@pytest.mark.slow
def test_escape_cancels_an_edit_and_leaves_the_reply_alone(tab, script):
    talk(tab, "one")
    with script.held():
        say(tab, "two")
        click(tab, "Edit")
        tab.keyboard.press("Escape")
        expect(message_box(tab)).to_have_value("")
    expect(last_turn(tab).locator(".answer")).to_have_text("Fine.")
