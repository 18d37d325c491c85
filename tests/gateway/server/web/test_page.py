"""The page, in headless Chromium against real servers."""

import base64
import io
import math
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import ENDLESS, KEY, attach, click, enter_key, last_turn, say, visit
from tests.support.models import PINNED_SMOL
from tests.support.server import CHAT, Server

QUESTION = "What is the capital of France?"


def sent_image(request):
    part, _ = request.post_data_json["messages"][-1]["content"]
    assert part["image_url"]["detail"] == "auto"
    return Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))


def direct_reply(server, request):
    body = request.post_data_json | {"stream": False, "stream_options": None}
    return server.post(CHAT, **body)["choices"][0]


def test_a_chat_keeps_its_history_and_settings(page, server):
    page.get_by_text("More settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    first = direct_reply(server, say(page, QUESTION))["message"]["content"]
    expect(last_turn(page).locator(".answer")).to_have_text(first)
    assert "Paris" in first
    page.reload()
    body = say(page, "And of Italy?").post_data_json
    said = [message["content"] for message in body["messages"]]
    assert said == ["Be brief.", QUESTION, first, "And of Italy?"]
    assert (body["temperature"], body["max_tokens"], "top_p" in body) == (0, 12, False)
    expect(last_turn(page)).to_contain_text("tok/s")
    click(page, "New chat")
    page.reload()
    expect(page.get_by_text("What shall we talk about?")).to_be_visible()


def test_a_reload_resumes_the_reply(page, server):
    page.get_by_label("Max tokens").fill("150")
    page.get_by_label("Colour tokens").check()
    page.evaluate("""() => new MutationObserver((_, observer) => {
        if (!document.querySelector(".tokens span")) return;
        observer.disconnect();
        location.reload();
    }).observe(document.body, { childList: true, subtree: true })""")
    server.wait_until_idle()
    before = server.metric("vllm:generation_tokens_total")
    with page.expect_request("**/v1/streams/*") as resumed:
        request = say(page, "Write a long story about a ferryman.")
    assert resumed.value.headers["last-event-id"].startswith(request.headers["x-session-id"])
    shown = last_turn(page).locator(".tokens").text_content()
    server.wait_until_idle()
    assert server.metric("vllm:generation_tokens_total") - before == 150
    assert shown == direct_reply(server, request)["message"]["content"]


def test_a_lost_connection_is_taken_up_again(parrot_page):
    def cut_short(route):
        events = route.fetch().text().split("\n\n")
        route.fulfill(body="\n\n".join(events[:3]) + "\n\n" + events[3][:20])

    parrot_page.route(f"**{CHAT}", cut_short)
    say(parrot_page, "one two three four five six")
    expect(last_turn(parrot_page).locator(".answer")).to_have_text("one two three four five six")


def test_stop_ends_the_work_and_keeps_the_text(parrot_page, parrots):
    page = parrot_page
    session = say(page, ENDLESS).headers["x-session-id"]
    expect(page.locator(".answer")).to_contain_text("round round")
    expect(page.locator(".chart.queue")).to_contain_text("1 running, 0 waiting")
    with page.expect_response("**/v1/cancel/*") as cancelled:
        click(page, "Stop")
    assert cancelled.value.ok
    expect(last_turn(page, "stopped")).to_contain_text("Stopped")
    assert '"cancelled"' in parrots.http.get(f"/v1/streams/{session}").text
    expect(page.locator(".chart.queue")).to_contain_text("0 running")
    assert say(page, "again").post_data_json["messages"][1]["content"].startswith("round round")
    expect(last_turn(page).locator(".answer")).to_have_text("again")


def test_a_stop_that_overtakes_its_request_still_counts(parrot_page, parrots):
    page, held = parrot_page, []
    page.route(f"**{CHAT}", lambda route: held.append(route))
    session = say(page, ENDLESS).headers["x-session-id"]
    with page.expect_response(lambda reply: "/cancel/" in reply.url and reply.status == 404):
        page.keyboard.press("Escape")
    with page.expect_response(lambda reply: "/cancel/" in reply.url and reply.ok):
        held[0].continue_()
    assert '"cancelled"' in parrots.http.get(f"/v1/streams/{session}").text


def test_html_stays_text(parrot_page):
    page, html = parrot_page, "<img src=x onerror=alert(1)> <script>alert(2)</script> <b>no</b>"
    page.get_by_label("Model").select_option(label="<i>kea</i>")
    assert say(page, f"{html} **yes**").post_data_json["model"] == "<i>kea</i>"
    answer = last_turn(page).locator(".answer")
    expect(answer).to_have_text(f"{html} yes")
    assert answer.locator("*").evaluate_all("all => all.map(n => n.localName)") == ["p", "strong"]
    expect(page.locator(".question")).to_have_text(f"{html} **yes**")


def test_reasoning_is_folded_and_not_sent_back(parrot_page):
    def think_first(route):
        events = route.fetch().text()
        route.fulfill(body=events.replace('"content":"hmm ', '"reasoning_content":"hmm '))

    parrot_page.route(f"**{CHAT}", think_first, times=1)
    say(parrot_page, "hmm hmm yes")
    turn = last_turn(parrot_page)
    expect(turn.locator(".answer")).to_have_text("yes")
    expect(turn.locator(".reasoning .prose")).to_be_hidden()
    turn.get_by_text("Reasoning").click()
    expect(turn.locator(".reasoning").get_by_text("hmm hmm")).to_be_visible()
    assert say(parrot_page, "so").post_data_json["messages"][1]["content"] == "yes "


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_the_policy_forbids_markup_from_strings(browser, server, path):
    page = browser.new_page()
    page.goto(server.url + path)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>no</b>'")
    page.close()


def test_a_reply_that_breaks_off_can_be_retried(parrot_page):
    first = say(parrot_page, "before the crash comes")
    turn = last_turn(parrot_page, "failed")
    expect(turn.get_by_role("alert")).to_contain_text("The reply broke off")
    expect(turn.locator(".answer")).to_have_text("before the")
    with parrot_page.expect_request(f"**{CHAT}") as second:
        click(parrot_page, "Retry")
    assert second.value.post_data_json == first.post_data_json
    assert second.value.headers["x-session-id"] != first.headers["x-session-id"]


def test_tokens_show_their_probabilities(page, server):
    page.get_by_label("Colour tokens").check()
    scored = direct_reply(server, say(page, QUESTION))["logprobs"]["content"]
    tokens = last_turn(page).locator(".tokens span")
    assert tokens.all_text_contents() == [each["token"] for each in scored]
    doubts = tokens.evaluate_all("all => all.map(n => +n.style.getPropertyValue('--doubt'))")
    assert doubts == pytest.approx([1 - math.exp(each["logprob"]) for each in scored], abs=1e-3)
    page.locator(".tokens").press("ArrowRight")
    expect(page.get_by_role("tooltip")).to_contain_text(f"{math.exp(scored[0]['logprob']):.1%}")
    tokens.nth(1).hover()
    expect(page.get_by_role("tooltip").locator(".chosen")).to_contain_text(scored[1]["token"])
    click(page, "Show text")
    expect(page.locator(".answer")).to_be_visible()


@pytest.mark.slow
def test_the_charts_follow_the_server(page):
    page.get_by_label("Max tokens").fill("2000")
    say(page, "Write a very long story about a ferryman.")
    expect(page.locator(".chart.speed b")).to_have_text(re.compile(r"^[1-9]"))
    for chart in (".chart.queue", ".chart.kv"):
        plot = page.locator(chart).get_by_role("img")
        expect(plot).to_have_accessible_name(re.compile(r"peak (?!0$)"))
    page.keyboard.press("Escape")
    expect(page.locator(".chart.speed b")).to_have_text("0")
    expect(page.locator(".chart.kv b")).to_have_text("0.0%")


def test_a_text_model_refuses_an_image_and_the_chat_goes_on(page, server):
    attach(page, Image.new("RGB", (40, 30), "red"))
    request = say(page, "What is this?")
    assert sent_image(request).size == (40, 30)
    reason = server.refusal(CHAT, **request.post_data_json)["message"]
    expect(last_turn(page, "failed").get_by_role("alert")).to_contain_text(reason)
    assert len(say(page, QUESTION).post_data_json["messages"]) == 1
    expect(last_turn(page)).to_contain_text("Paris")


def test_a_large_image_shrinks_and_can_be_taken_back(page):
    attach(page, Image.new("RGBA", (3072, 1024)))
    image = sent_image(say(page, QUESTION))
    assert (image.size, image.getpixel((9, 9))) == ((1536, 512), (255, 255, 255))
    last_turn(page, "failed")
    click(page, "Edit")
    click(page, "Remove picture.png")
    click(page, "Send")
    expect(page.locator(".turn")).to_contain_text("Paris")


def test_bad_input_is_pointed_out(page):
    page.locator("#files").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": b"no"}
    )
    expect(page.get_by_role("alert")).to_contain_text("a.png is not an image")
    page.get_by_label("Top p").fill("7")
    page.get_by_label("Message", exact=True).fill(QUESTION)
    click(page, "Send")
    expect(page.get_by_label("Top p")).to_be_focused()
    expect(page.get_by_label("Message", exact=True)).to_have_value(QUESTION)


@pytest.mark.slow
def test_a_key_is_asked_for_and_lasts_as_long_as_the_tab(browser, parrots):
    with visit(browser, parrots.url) as page:
        expect(page.get_by_role("status")).to_have_text("Needs a key")
        page.get_by_label("Message", exact=True).fill("hello")
        click(page, "Send")
        expect(page.get_by_label("API key")).to_be_focused()
        enter_key(page, "a guess")
        expect(page.get_by_role("status")).to_have_text("Wrong key")
        click(page, "Send")
        expect(page.get_by_role("alert")).to_contain_text("does not accept this API key")
        enter_key(page, KEY)
        expect(page.get_by_role("status")).to_have_text("Ready")
        page.reload()
        expect(page.get_by_role("status")).to_have_text("Ready")
        click(page, "Send")
        expect(last_turn(page).locator(".answer")).to_have_text("hello")
        assert KEY not in page.evaluate("JSON.stringify(localStorage)")
        page.get_by_role("link", name="API").click()
        expect(page.get_by_text(CHAT, exact=True)).to_be_visible()


def test_nothing_overflows_a_phone(parrot_page):
    page = parrot_page
    page.set_viewport_size({"width": 320, "height": 600})
    say(page, "wide" * 80)
    last_turn(page)
    overflowing = "all => all.filter(n => n.scrollWidth > n.clientWidth).map(n => n.localName)"
    boxes = page.locator("html, .bar, #scroller, #panel")
    assert boxes.evaluate_all(overflowing) == []
    expect(page.get_by_label("Model")).to_be_hidden()
    click(page, "Chats and settings")
    expect(page.get_by_label("Model")).to_be_visible()
    assert boxes.evaluate_all(overflowing) == []


@pytest.mark.slow
def test_the_reference_lists_every_route_and_calls_one(browser, server):
    with visit(browser, f"{server.url}/docs") as page:
        chat = operation(page, CHAT)
        paths = server.http.get("/openapi.json").json()["paths"]
        assert set(page.locator(".opblock-summary-path").all_text_contents()) == paths.keys()
        expect(page.locator(".info code").first).to_have_text("X-Tidemill-Ignored")
        chat.get_by_role("tab", name="Schema").first.click()
        expect(chat.get_by_text("top_logprobs", exact=True).first).to_be_visible()
        expect(chat.get_by_text("Variables for the model's chat template.")).to_be_visible()
        expect(chat.get_by_text("x-refused-fields").first).to_be_visible()
        click(page, "Execute")
        expect(chat.locator(".live-responses-table")).to_contain_text('"chat.completion"')


def operation(page, path):
    """Unfold the first operation at a path in the reference."""
    block = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]')).first
    block.locator(".opblock-summary-method").click()
    return block


def test_the_reference_asks_for_a_key_sends_it_and_never_shows_it(browser, parrots):
    with visit(browser, f"{parrots.url}/docs") as page:
        expect(page.get_by_role("alert")).to_contain_text("a valid API key is needed")
        enter_key(page, KEY)
        models = operation(page, "/v1/models")
        click(page, "Execute")
        expect(models.locator(".live-responses-table")).to_contain_text("<i>kea</i>")
        expect(models.locator(".curl-command")).to_contain_text(f"{parrots.url}/v1/models")
        expect(page.locator("body")).not_to_contain_text(KEY)


@pytest.mark.slow
def test_every_part_of_the_reference_unfolds_within_the_policy(browser, server):
    with visit(browser, f"{server.url}/docs") as page:
        operations = page.locator(".opblock-summary-control")
        operations.first.wait_for()
        operations.evaluate_all("all => all.forEach(button => button.click())")
        expect(page.locator(".opblock .responses-wrapper")).to_have_count(operations.count())
        expect(page.locator("#reference")).not_to_contain_text("Could not render")


@pytest.mark.parametrize(
    "name", ["absent.js", "oauth2-redirect.html", "%2e%2e", "..%2ffiles.py", "%00", "a" * 999]
)
def test_only_the_pages_own_files_are_served(server, name):
    assert server.status(f"/static/{name}") == 404


@pytest.mark.slow
def test_a_vision_model_sees_an_attached_image(browser):
    with (
        Server("HuggingFaceTB/SmolVLM-256M-Instruct") as vision,
        visit(browser, vision.url) as page,
    ):
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("16")
        for colour in ("red", "blue"):
            click(page, "New chat")
            attach(page, Image.new("RGB", (64, 64), colour))
            say(page, "What colour is this image?")
            assert colour in last_turn(page).locator(".answer").inner_text().lower()
        page.reload()
        expect(page.get_by_role("img", name="picture.png")).to_have_js_property("naturalWidth", 64)


@pytest.mark.slow
def test_a_reply_outlives_a_killed_server(browser, smol, tmp_path):
    arguments = (*PINNED_SMOL, "--session-db", tmp_path / "streams.db")
    with Server(*arguments) as first, visit(browser, first.url) as page:
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("300")
        page.get_by_label("Colour tokens").check()
        request = say(page, "Write a long story about a ferryman.")
        page.locator(".tokens span").first.wait_for()
        first.process.kill()
        expect(page.locator(".facts")).to_have_text("Reconnecting")
        expect(page.get_by_role("status")).to_have_text("Offline")
        with Server(*arguments, port=first.port) as second:
            shown = last_turn(page).locator(".tokens").text_content()
            scored = direct_reply(second, request)["logprobs"]["content"]
            assert shown == "".join(each["token"] for each in scored)
            expect(page.get_by_role("status")).to_have_text("Ready")
