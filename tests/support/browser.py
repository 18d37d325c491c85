"""The system's Chromium, driven by Playwright."""

import contextlib
import io
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 90_000
KEY = "the-millers-key"
ENDLESS = "round " * 5000
_NO_BACKGROUND_NETWORKING = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    """Playwright runs an event loop meanwhile, so leave before any async test begins."""
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(found, None)):
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_NO_BACKGROUND_NETWORKING)
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def visit(browser, url, **options):
    """A fresh tab. A script error, a breach of the policy or a foreign request fails the test."""
    origin, faults = "/".join(url.split("/")[:3]) + "/", []

    def note_message(message):
        # Refusals and cut connections are what many tests are about.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with contextlib.closing(browser.new_context(**options)) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", note_message)
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.goto(url)
        yield page
    assert not faults


def say(page, text):
    """Send a message, and return the request that the page made for it."""
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value


def last_turn(page, state="done"):
    turn = page.locator(".turn").last
    expect(turn).not_to_have_attribute("data-state", "streaming")
    assert turn.get_attribute("data-state") == state, turn.inner_text()
    return turn


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def attach(page, image, name="picture.png"):
    image.save(encoded := io.BytesIO(), "PNG")
    with page.expect_file_chooser() as chooser:
        click(page, "Attach images")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": encoded.getvalue()})
    expect(page.get_by_role("img", name=name)).to_be_visible()
