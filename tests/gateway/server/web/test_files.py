"""Attachments other than pictures, on a server with no speech model."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import last_turn, pick, talk
from tests.support.pdfs import pdf_of
from tests.support.pictures import disc

pytestmark = pytest.mark.slow


def test_a_pdf_is_read_in_each_turn_and_outlives_a_reload(tab, script):
    pick(tab, "tides.pdf", "application/pdf", pdf_of(disc("red"), "High water is at 16:20."))
    expect(tab.get_by_role("button", name="Remove tides.pdf")).to_be_visible()
    talk(tab, "When?")
    expect(last_turn(tab)).to_contain_text("Some PDF pages left out")
    tab.reload()
    expect(tab.locator(".question .pdf")).to_have_text("tides.pdf")
    talk(tab, "Are you sure?")
    assert ["16:20" in prompt["text"] for prompt in script.prompts] == [True, True]


def test_sound_is_refused_without_a_speech_model(tab):
    expect(tab.get_by_role("button", name="Record")).to_be_hidden()
    pick(tab, "memo.wav", "audio/wav", b"RIFF")
    expect(tab.get_by_role("alert")).to_contain_text("no speech model to transcribe memo.wav")
