"""A stream of any API goes on as it began, or ends with an error.

A crash is staged by cutting the store back, so that it falls at a known event."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.file_server import file_server
from tests.support.pictures import disc, file_of, image_part, user
from tests.support.qwen_vl import write_qwen_vl
from tests.support.server import ASK, CHAT, TEXT, Server, sse_data, wait_until

BATCH = {"text": ["a", "b"], "sampling_params": {"max_new_tokens": 5, "n": 2}}
# None has a seed.
REQUESTS = {
    "chat": (CHAT, {"messages": ASK, "max_tokens": 6, "n": 2}),
    "completions": (TEXT, {"prompt": ["a", "b"], "max_tokens": 6}),
    "responses": ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}),
    "anthropic": ("/v1/messages", {"messages": ASK, "max_tokens": 12}),
    "ollama-chat": ("/api/chat", {"messages": ASK, "options": {"num_predict": 12}}),
    "ollama-generate": ("/api/generate", {"prompt": "a", "options": {"num_predict": 12}}),
    "sglang": ("/generate", BATCH),
}
# How many events the store keeps. With -1, all but the last.
CUTS = (1, 7, -1)
BACKEND = """
[[backends]]
served_model_name = "{}"
model = "{}"
kv_cache_memory = "32MiB"
max_model_len = 500
media = {{ allowed_networks = ["127.0.0.1/32"] }}
{}
"""
_VARYING = re.compile(
    r'"(timings|\w+_duration|created_at|completed_at|cache\w+_tokens|input_tokens)":'
    r'(\{.*?\}|"[^"]*"|\d+)|"id":"[0-9a-f]{32}"'
)


def events_of(response):
    assert response.status_code == 200, response.text
    is_lines = "ndjson" in response.headers["content-type"]
    return response.text.split("\n" if is_lines else "\n\n")[:-1]


def steady(events):
    return [_VARYING.sub("", each) for each in events]


def ask(server, api, session, model="same", last=None):
    path, body = REQUESTS[api]
    headers = {"X-Session-Id": session} | ({"Last-Event-ID": f"{session}:{last}"} if last else {})
    return events_of(server.send(path, headers, model=model, stream=True, **body))


def cut_back(path, kept_by_session):
    with closing(sqlite3.connect(path)) as store, store:
        store.execute("UPDATE streams SET finished = FALSE")
        for session, kept in kept_by_session.items():
            store.execute("DELETE FROM events WHERE id = ? AND number >= ?", (session, kept))


@pytest.fixture(scope="module")
def restarted(tiny_chat, smol_tokenizer, tmp_path_factory):
    """The second server, and each session's whole stream with how many events the store kept."""
    folder = tmp_path_factory.mktemp("restarted")
    write_qwen_vl(folder / "seer", smol_tokenizer)

    def start(changed):
        tables = [
            BACKEND.format("same", tiny_chat, ""),
            BACKEND.format("changed", tiny_chat, changed),
            BACKEND.format("seer", folder / "seer", ""),
        ]
        (folder / "c.toml").write_text("".join(tables))
        return Server("--config", folder / "c.toml", "--session-db", folder / "s.db")

    streams = {}
    with file_server(file_of(disc("red"))) as steady_site, file_server(b"") as changing_site:
        changing_site.content = steady_site.content
        with start("") as server:
            for api in REQUESTS:
                for cut in CUTS:
                    whole = ask(server, api, f"{api}.{cut}")
                    streams[f"{api}.{cut}"] = whole, cut % len(whole)
                streams[f"{api}.changed"] = ask(server, api, f"{api}.changed", "changed"), 1
            for name, site in (("same-image", steady_site), ("other-image", changing_site)):
                messages = [user(image_part(f"{site.url}/file"), "What is this?")]
                body = {"model": "seer", "messages": messages, "max_tokens": 9, "stream": True}
                streams[name] = events_of(server.send(CHAT, session_id=name, **body)), 3
        cut_back(folder / "s.db", {name: kept for name, (_, kept) in streams.items()})
        changing_site.content = file_of(disc("blue"))
        with start("sampling = { temperature = 0.99 }") as server:
            server.folder = folder
            yield server, streams


@pytest.mark.parametrize("api", REQUESTS)
@pytest.mark.slow
def test_a_stream_resumes_after_any_event(restarted, api):
    server, _ = restarted
    whole = ask(server, api, "live")
    assert len(whole) > 7
    for last in range(1, len(whole)):
        assert f"live:{last}" in whole[last]
        assert ask(server, api, "live", last=last) == whole[last + 1 :]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("api", REQUESTS)
@pytest.mark.slow
def test_a_stream_goes_on_after_a_restart(restarted, api, cut):
    server, streams = restarted
    whole, kept = streams[f"{api}.{cut}"]
    resumed = events_of(server.http.get(f"/v1/streams/{api}.{cut}"))
    assert resumed[:kept] == whole[:kept]
    assert steady(resumed) == steady(whole)


@pytest.mark.slow
def test_stored_tokens_are_not_generated_again(tiny_chat, tmp_path):
    flags = tiny_chat, "--session-db", tmp_path / "s.db", "--served-model-name", "same"
    with Server(*flags) as server:
        whole = ask(server, "sglang", "s")
    cut_back(tmp_path / "s.db", {"s": len(whole) - 1})
    with Server(*flags) as server:
        assert steady(ask(server, "sglang", "s")) == steady(whole)
        # Only the last token of each of the four choices.
        assert server.metric("vllm:generation_tokens_total") == 4


@pytest.mark.parametrize("api", REQUESTS)
@pytest.mark.slow
def test_a_stream_ends_with_an_error_once_a_default_has_changed(restarted, api):
    server, streams = restarted
    first, error, *end = events_of(server.http.get(f"/v1/streams/{api}.changed"))
    assert first == streams[f"{api}.changed"][0][0]
    assert "cannot be continued" in error
    assert end in ([], ["data: [DONE]"])


@pytest.mark.slow
def test_a_stream_goes_on_only_with_the_same_image(restarted):
    server, streams = restarted
    resumed = events_of(server.http.get("/v1/streams/same-image"))
    assert steady(resumed) == steady(streams["same-image"][0])
    *stored, error, _ = events_of(server.http.get("/v1/streams/other-image"))
    assert stored == streams["other-image"][0][:3]
    assert "images or videos are no longer the same" in error


@pytest.mark.slow
def test_deleting_a_response_deletes_its_stream(restarted):
    server, _ = restarted
    body = {"model": "same", "input": "a fleeting secret", "max_output_tokens": 16, "stream": True}
    created, *_ = events_of(server.send("/v1/responses", {"X-Session-Id": "secret"}, **body))
    name = json.loads(created.partition("data: ")[2])["response"]["id"]

    def is_on_disk():
        return any(b"fleeting secret" in path.read_bytes() for path in server.folder.glob("s.db*"))

    assert is_on_disk()
    assert server.http.delete(f"/v1/responses/{name}").status_code == 200
    assert server.status("/v1/streams/secret") == 404
    wait_until(lambda: not is_on_disk())


@pytest.mark.slow
def test_a_store_of_version_2_opens_whole(smol, tmp_path):
    """Release 0.1.0 wrote it. The stream "cut" has 5 of its 8 tokens, of another arithmetic."""
    with closing(sqlite3.connect(tmp_path / "s.db")) as store:
        store.executescript((Path(__file__).parent / "store_2.sql").read_text())
        rows = store.execute("SELECT id, number, data FROM events ORDER BY number").fetchall()
    with Server(smol, "--session-db", tmp_path / "s.db") as server:
        texts = {name: server.http.get(f"/v1/streams/{name}").text for name in ("whole", "cut")}
    for name, text in texts.items():
        stored = [
            f"id: {name}:{number}\n{data.decode()}" for of, number, data in rows if of == name
        ]
        assert text.startswith("".join(stored))
    chunks = sse_data(texts["cut"])
    assert (len(chunks), chunks[-1]["error"]["code"]) == (6, "not_resumable")
