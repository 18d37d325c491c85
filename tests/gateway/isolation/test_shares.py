"""Keys share the engine and the stream store, and each pays for its own work."""

import pytest

from gateway.routes.ocr import ROUTES as OCR
from tests.support import hostile
from tests.support.server import TEXT, wait_until

RUNNING = "vllm:num_requests_running"


def assert_room_is_made(greedy, other):
    with greedy.open_socket(TEXT, **hostile.MANY_CHOICES | {"max_tokens": 30_000}):
        wait_until(lambda: greedy.metric(RUNNING) == 128)
        assert len(other.post(TEXT, prompt="a", n=3, max_tokens=2)["choices"]) == 3
        assert greedy.metric(RUNNING) > 120
    greedy.wait_until_idle()


def test_many_choices_make_room_for_another_key(shared):
    assert_room_is_made(shared("a"), shared("b"))


def test_choices_beyond_a_keys_share_of_the_queue_take_turns(shared):
    greedy = shared("a")
    with greedy.open_socket(TEXT, prompt="a", n=512, max_tokens=30_000, ignore_eos=True):
        wait_until(lambda: greedy.metric(RUNNING) == 128)
        assert greedy.metric("vllm:num_requests_waiting") == 128
    greedy.wait_until_idle()
    assert len(greedy.post(TEXT, prompt="a", n=512, max_tokens=1)["choices"]) == 512


def test_without_keys_they_make_room_for_another_request(tiny_server):
    assert_room_is_made(tiny_server("plain"), tiny_server("plain"))


def is_overdrawn(server):
    return server.send("/tokenize", prompt="").status_code == 429


def test_a_prompt_is_charged_if_its_client_leaves(shared):
    client = shared("frugal-prompt")
    with client.open_socket(TEXT, prompt=list(range(32_000)), max_tokens=1):
        wait_until(lambda: client.metric(RUNNING))
    client.wait_until_idle()
    assert is_overdrawn(client)


@pytest.mark.slow
def test_a_batchs_unread_prompts_are_charged(shared):
    client = shared("frugal-batch")
    before = client.metric("vllm:prompt_tokens_total")
    # Prompts are sent in turn, so the stream never gets to the second.
    settings = [{"max_new_tokens": 30_000, "ignore_eos": True}, {"max_new_tokens": 1}]
    body = {"input_ids": [[5], [6] * 20_000], "sampling_params": settings, "stream": True}
    with client.open_socket("/generate", **body):
        wait_until(lambda: client.metric("vllm:prompt_tokens_total") > before + 20_000)
        wait_until(lambda: client.metric(RUNNING) == 1)
    client.wait_until_idle()
    wait = int(client.send("/tokenize", prompt="").headers["retry-after"])
    assert wait > 60 * 19_000 / 100


@pytest.mark.parametrize(
    ("path", "body"),
    [("/tokenize", {"prompt": "1" * 500}), ("/v1/ocr", OCR[0].operation.example)],
    ids=["tokenize", "ocr"],
)
def test_other_routes_count_against_a_key(shared, path, body):
    frugal, narrow = shared(f"frugal-{path.rpartition('/')[2]}"), shared("narrow")
    frugal.post(path, **body)
    assert frugal.refusal(path, 429, **body)["code"] == "rate_limit_exceeded"
    with narrow.open_socket(TEXT, prompt="a", max_tokens=30_000, ignore_eos=True):
        wait_until(lambda: narrow.metric(RUNNING))
        assert "1 concurrent" in narrow.refusal(path, 429, **body)["message"]
    narrow.wait_until_idle()


def test_a_keys_streams_make_way_only_for_its_own(shared):
    def store(key, name, size):
        return shared(key).stream(TEXT, prompt="a", max_tokens=1, session_id=name, user="x" * size)

    def is_kept(key, name):
        return shared(key).http.get(f"/v1/streams/{name}", headers=shared(key).headers).is_success

    store("b", "old", 500_000)
    for number in range(9):
        store("a", f"s{number}", 500_000)
    assert [is_kept("a", "s0"), is_kept("a", "s8"), is_kept("b", "old")] == [False, True, True]
    store("b", "new", 200_000)
    assert is_kept("b", "old")
    growing = hostile.MANY_CHOICES | {"session_id": "growing", "logprobs": 5}
    assert "this key's share" in shared("a").stream(TEXT, **growing)[-1]["error"]["message"]
    assert is_kept("b", "old")
