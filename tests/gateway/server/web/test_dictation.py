"""Recordings and audio files, in Chromium, to whisper-tiny."""

import contextlib
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, click, hold, last_turn, message_box, pick, visit
from tests.support.plugin import install_parrot
from tests.support.server import Server, wait_until
from tests.support.speech import clip_path, long_recording, wav_of, whisper_folder

pytestmark = pytest.mark.slow

HEARD = "young man"
# A name for loopback that browsers do not take for a secure one.
PLAIN_HOST = "mill.test"
NOTE_TRACKS = """() => {
    const devices = navigator.mediaDevices;
    const open = devices.getUserMedia.bind(devices);
    devices.getUserMedia = async (wanted) => (window.opened = await open(wanted));
}"""
IS_RELEASED = "() => opened.getTracks().every(({ readyState }) => readyState === 'ended')"


@pytest.fixture(scope="module")
def browser():
    with chromium(
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={clip_path()}",
        f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ) as running:
        yield running


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A speech model that loads on demand, listed before a model that chats."""
    folder = tmp_path_factory.mktemp("both")
    (folder / "config.toml").write_text(
        f'[[backends]]\nmodel = "{whisper_folder()}"\nserved_model_name = "ears"\nlazy = true\n'
        '[[backends]]\nkind = "parrot"\nserved_model_name = "polly"\n'
    )
    arguments = ("--config", folder / "config.toml", "--allowed-hosts", PLAIN_HOST)
    with Server(*arguments, env=install_parrot(folder)) as running:
        yield running


@contextlib.contextmanager
def ready(browser, url, permissions=("microphone",)):
    with visit(browser, url, permissions=permissions) as page:
        expect(page.get_by_role("status")).to_have_text("Ready")
        expect(page.get_by_role("button", name="Record")).to_be_visible()
        yield page


@pytest.fixture
def page(browser, both):
    with ready(browser, both.url) as opened:
        yield opened


def pick_clip(page):
    pick(page, "memo.wav", "audio/wav", clip_path().read_bytes())


def test_a_recording_is_added_to_the_message_and_can_be_sent(page):
    expect(page.locator("[name=model] option")).to_have_text(["polly"])
    expect(page.get_by_label("Transcribe with")).to_have_value("ears")
    page.evaluate(NOTE_TRACKS)
    message_box(page).fill("Quote:")
    click(page, "Record")
    # The clip lasts three seconds, and repeats.
    expect(page.locator("#dictation")).to_contain_text(re.compile(r"Recording 0:(0[7-9]|[1-5])"))
    click(page, "Record")
    expect(message_box(page)).to_have_value(re.compile(f"^Quote: .*{HEARD}"))
    assert page.evaluate(IS_RELEASED)
    expect(page.locator("#dictation")).to_be_hidden()
    page.keyboard.press("Enter")
    expect(last_turn(page).locator(".answer")).to_contain_text(HEARD, ignore_case=True)


def test_escape_discards_a_recording_and_frees_the_microphone(page):
    held = hold(page, "/v1/audio/transcriptions")
    page.evaluate(NOTE_TRACKS)
    click(page, "Record")
    expect(page.locator("#dictation")).to_contain_text("Recording")
    page.keyboard.press("Escape")
    wait_until(lambda: page.evaluate(IS_RELEASED))
    expect(page.locator("#dictation")).to_be_hidden()
    assert not held


def test_a_long_file_shows_its_progress_and_can_be_discarded(page, both, tmp_path):
    samples, _ = long_recording(400)
    (path := tmp_path / "talk.wav").write_bytes(wav_of(samples))
    page.locator("#files").set_input_files(path)
    expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile(r"^0\.\d"))
    expect(page.locator("#dictation")).to_contain_text(re.compile("he |him"))
    with page.expect_event("requestfailed", lambda sent: sent.url.endswith("transcriptions")):
        click(page, "Discard")
    both.wait_until_idle()
    expect(message_box(page)).to_have_value("")
    pick_clip(page)
    expect(message_box(page)).to_have_value(re.compile(HEARD))


def test_a_failure_names_its_cause_and_keeps_the_audio(page):
    page.get_by_label("Spoken language").fill("zz")
    pick_clip(page)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("memo.wav could not .*language"))
    page.get_by_label("Spoken language").fill("EN")
    page.route("**/transcriptions", lambda route: route.abort(), times=1)
    click(page, "Try again")
    expect(page.get_by_role("alert")).to_contain_text("the connection to the server failed")
    click(page, "Try again")
    expect(message_box(page)).to_have_value(re.compile(HEARD))
    expect(page.get_by_role("alert")).to_be_hidden()


def test_silence_and_a_broken_file_are_pointed_out(page):
    pick(page, "quiet.wav", "audio/wav", wav_of([0] * 32_000))
    expect(page.get_by_role("alert")).to_have_text("No speech was heard in quiet.wav.")
    pick(page, "torn.mp3", "audio/mpeg", b"no sound")
    expect(page.get_by_role("alert")).to_contain_text("torn.mp3 could not be transcribed")
    expect(message_box(page)).to_have_value("")


def test_a_microphone_that_is_withheld_is_explained_and_files_still_work(browser, both):
    plain_url = both.url.replace("127.0.0.1", PLAIN_HOST)
    for url, advice in [(both.url, "Allow it in the site's settings"), (plain_url, "HTTPS")]:
        with ready(browser, url, permissions=[]) as page:
            click(page, "Record")
            expect(page.get_by_role("alert")).to_contain_text(advice)
            pick_clip(page)
            expect(message_box(page)).to_have_value(re.compile(HEARD))


def test_an_upstreams_speech_model_is_told_by_its_name(browser, both, tmp_path):
    table = f'[[backends]]\nkind = "upstream"\nurl = "{both.url}/v1"\n'
    (tmp_path / "router.toml").write_text(
        f'{table}model = "ears"\nserved_model_name = "whisper-1"\n{table}model = "polly"\n'
    )
    with Server("--config", tmp_path / "router.toml") as router, ready(browser, router.url) as page:
        expect(page.locator("[name=model] option")).to_have_text(["polly"])
        pick_clip(page)
        expect(message_box(page)).to_have_value(re.compile(HEARD))


def test_with_only_a_speech_model_the_page_collects_transcripts(browser):
    clipboard = ["clipboard-read", "clipboard-write"]
    with Server(whisper_folder()) as server, ready(browser, server.url, clipboard) as page:
        expect(page.get_by_role("heading", name="Speech to text")).to_be_visible()
        for hidden in ("#send", ".starters", "[name=model]"):
            expect(page.locator(hidden)).to_be_hidden()
        page.locator("#files").set_input_files([clip_path(), clip_path("0930.wav")])
        expect(message_box(page)).to_have_value(re.compile(f"{HEARD}.?\n\n.*himself"))
        page.keyboard.press("Enter")
        click(page, "Copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        copied = page.evaluate("navigator.clipboard.readText()")
        assert (copied, copied[-1]) == (message_box(page).input_value(), "\n")
        expect(page.locator(".turn")).to_have_count(0)
