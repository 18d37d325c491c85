"""Token colours, with a model that thinks and with a reply that is still arriving."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    last_turn,
    say,
    talk,
)


@pytest.mark.parametrize("text", ["think", "🌊 The sea."])
def test_thoughts_stay_folded(tab, script, text):
    script.says(f"<think>I think {text}</think>\n\n{text}")
    tab.get_by_label("Colour tokens").check()
    talk(tab, "tides")
    thoughts, shown = tab.locator(".reasoning .tokens"), tab.locator(".turn > div > .tokens")
    expect(shown).to_have_text(f"{text}<|im_end|>")
    expect(thoughts).to_be_hidden()
    tab.get_by_text("Reasoning").click()
    expect(thoughts).to_be_visible()
    expect(thoughts).to_have_text(f"<think>I think {text}</think>")


def test_escape_closes_the_alternatives_and_nothing_else(tab, script):
    tab.get_by_label("Colour tokens").check()
    talk(tab, "one")
    tokens, alternatives = tab.locator(".turn > div > .tokens").first, tab.get_by_role("tooltip")
    with script.held():
        say(tab, "two")
        for point in (tokens.locator("span").first.hover, lambda: tokens.press("ArrowRight")):
            point()
            expect(alternatives).to_be_visible()
            tab.keyboard.press("Escape")
            expect(alternatives).to_be_hidden()
            expect(tab.get_by_role("button", name="Stop")).to_be_visible()
        tab.keyboard.press("Escape")
        last_turn(tab, "stopped")
