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
def chromium(*flags):
    """Playwright runs an event loop meanwhile, so leave before any async test begins."""
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(found, None)):
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        arguments = [*_NO_BACKGROUND_NETWORKING, *flags]
        browser = playwright.chromium.launch(executable_path=path, args=arguments)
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
        context.on("weberror", lambda raised: faults.append(raised.error.stack))
        context.on("console", note_message)
        context.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page = context.new_page()
        page.goto(url)
        yield page
    assert not faults


def another_tab(page):
    """A second tab of the same browser, under the same watch as the first."""
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def message_box(page):
    return page.get_by_label("Message", exact=True)


def answer(page):
    return page.locator(".answer").last


def said(request):
    return [each["content"] for each in request.post_data_json["messages"]]


def hold(page, path="/v1/chat/completions"):
    """Keep the page's requests for a path from the server, and return the list they land in."""
    held = []
    page.route(f"**{path}", lambda route: held.append(route))
    return held


def say(page, text):
    """Send a message, and return the request that the page made for it."""
    message_box(page).fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value


def talk(page, text):
    """Send a message, wait for the whole reply, and return the request."""
    request = say(page, text)
    last_turn(page)
    return request


def retry(page, turn=-1, name="Retry"):
    """Press a turn's button that asks again, and return the request."""
    with page.expect_request("**/v1/chat/completions") as sent:
        click(page.locator(".turn").nth(turn), name)
    return sent.value


def delete_chat(page, title):
    page.once("dialog", lambda dialog: dialog.accept())
    click(page, f"Delete {title}")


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


def pick(page, name, media_type, data):
    with page.expect_file_chooser() as chooser:
        click(page, "Attach files")
    chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": data})


def attach(page, image, name="picture.png"):
    image.save(encoded := io.BytesIO(), "PNG")
    pick(page, name, "image/png", encoded.getvalue())
    expect(page.get_by_role("img", name=name)).to_be_visible()
