"""Nothing that an agent has in its history may end its conversation."""

import pytest

from tests.support.dialects import CALL, ignored
from tests.support.server import ASK, CHAT

RESPONSES, MESSAGES, OLLAMA = "/v1/responses", "/v1/messages", "/api/chat"
# More than the limit on a request's text, which an attachment does not count against.
LARGE = "QUJD" * (3 << 19)
ANSWER = {"role": "assistant", "content": "It is open."}


def attachment(path, kind, data="QUJD"):
    media_type = {"image": "image/png", "file": "application/pdf"}[kind]
    url = f"data:{media_type};base64,{data}"
    source = {"type": "base64", "media_type": media_type, "data": data}
    return {
        (CHAT, "image"): {"type": "image_url", "image_url": {"url": url}},
        (CHAT, "file"): {"type": "file", "file": {"filename": "a.pdf", "file_data": url}},
        (RESPONSES, "image"): {"type": "input_image", "image_url": url},
        (RESPONSES, "file"): {"type": "input_file", "filename": "a.pdf", "file_data": url},
        (MESSAGES, "image"): {"type": "image", "source": source},
        (MESSAGES, "file"): {"type": "document", "title": "a.pdf", "source": source},
        (OLLAMA, "image"): data,
    }[path, kind]


def from_user(path, part):
    if path == OLLAMA:
        return {"role": "user", "content": "Look.", "images": [part]}
    return {"role": "user", "content": [{"type": "text", "text": "Look."}, part]}


def from_tool(path, part):
    """A question, a call and its result."""
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "c1", **CALL["function"]}
        return [*ASK, call, {"type": "function_call_output", "call_id": "c1", "output": [part]}]
    if path == MESSAGES:
        call = {"type": "tool_use", "id": "c1", "name": "set_sluice"}
        result = {"type": "tool_result", "tool_use_id": "c1", "content": [part]}
        return [*ASK, {"role": "assistant", "content": [call]}, from_user(path, result)]
    result = from_user(path, part) | {"role": "tool", "tool_call_id": "c1"}
    return [*ASK, {"role": "assistant", "tool_calls": [CALL]}, result]


def send(model, path, turns):
    if path == RESPONSES:
        return model.send(path, input=turns, store=False)
    limit = {} if path == OLLAMA else {"max_tokens": 9}
    return model.send(path, messages=turns, **limit)


KINDS = [
    (CHAT, "image", "messages.image"),
    (CHAT, "file", "messages.file"),
    (RESPONSES, "image", "input.input_image"),
    (RESPONSES, "file", "input.input_file"),
    (MESSAGES, "image", "messages.image"),
    (MESSAGES, "file", "messages.file"),
    (OLLAMA, "image", "messages.image"),
]


@pytest.mark.parametrize(("path", "kind", "reported"), KINDS)
def test_an_attachment_in_the_history_becomes_a_note(scripted, path, kind, reported):
    model = scripted("coder")
    part = attachment(path, kind)
    text = "QUJD" if path == OLLAMA else {"type": "text", "text": "It follows."}
    histories = [
        from_tool(path, attachment(path, kind, LARGE)),
        [*from_tool(path, part), ANSWER, *ASK],
        # Where a tool's message cannot hold it, agents send it next, as the user.
        [*from_tool(path, text), from_user(path, part)],
        [from_user(path, part), ANSWER, *ASK],
        # The user goes on after a refusal.
        [from_user(path, part), *ASK],
    ]
    note = "image left out: this model cannot read it"
    if kind == "file":
        note = "file a.pdf left out: it is no PDF, and other files are not read"
    for turns in histories:
        assert ignored(send(model, path, turns)) == {reported}
        assert f"[Attached {note}.]" in model.script.prompt
        assert "QUJD" not in model.script.prompt


@pytest.mark.parametrize(("path", "kind"), [each[:2] for each in KINDS])
def test_one_in_the_users_newest_turn_is_refused(scripted, path, kind):
    part = attachment(path, kind)
    newest = from_user(path, part)
    cause = "text only" if kind == "image" else "a.pdf: it is no PDF"
    for turns in ([newest], [*from_tool(path, part), ANSWER, newest]):
        response = send(scripted("coder"), path, turns)
        assert (response.status_code, cause in response.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "counter", "field"),
    [
        (CHAT, "/tokenize", "count"),
        (MESSAGES, f"{MESSAGES}/count_tokens", "input_tokens"),
        (RESPONSES, f"{RESPONSES}/input_tokens", "input_tokens"),
    ],
)
def test_counts_are_of_the_prompt_with_its_notes(scripted, path, counter, field):
    model = scripted("coder")
    turns = from_tool(path, attachment(path, "image"))
    counted = model.post(counter, **{"input" if path == RESPONSES else "messages": turns})
    assert not model.script.prompts
    send(model, path, turns)
    assert counted[field] == model.script.prompts[-1]["tokens"]


def test_openais_hosted_items_are_reported(scripted):
    model = scripted("coder")
    items = [
        {"type": "compaction", "encrypted_content": "gAAAA"},
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "tides"}},
        {"type": "image_generation_call", "id": "ig_1", "result": LARGE},
        {"type": "mcp_list_tools", "id": "ml_1", "server_label": "s", "tools": []},
        {"type": "tool_search_call", "execution": "server", "arguments": {}},
        {"type": "tool_search_output", "execution": "server", "tools": []},
    ]
    send(model, RESPONSES, [*ASK, ANSWER, *ASK])
    without = model.script.prompt
    response = send(model, RESPONSES, [*ASK, *items, ANSWER, *ASK])
    assert ignored(response) == {f"input.{each['type']}" for each in items}
    assert model.script.prompt == without
    stored = model.post(RESPONSES, input=[*ASK, *items[:2]])
    chained = model.send(RESPONSES, input="And?", previous_response_id=stored["id"])
    assert ignored(chained) == {"input.compaction", "input.web_search_call"}


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ({"type": "input_image", "file_id": "file-1"}, "file file-1"),
        ({"type": "input_audio", "input_audio": {"data": "QUJD", "format": "wav"}}, "audio"),
        ({"type": "input_video", "video_url": "data:video/mp4;base64,QUJD"}, "video"),
    ],
)
def test_uploads_sound_and_video_become_notes_too(scripted, part, kind):
    model = scripted("coder")
    assert send(model, RESPONSES, from_tool(RESPONSES, part)).is_success
    assert f"[Attached {kind} left out" in model.script.prompt
    assert send(model, RESPONSES, [from_user(RESPONSES, part)]).status_code == 400


def test_a_built_in_call_stays_with_the_clients_answer(scripted):
    model = scripted("gemma4")
    call = {"type": "local_shell_call", "call_id": "c1", "action": {"command": ["ebb"]}}
    result = {"type": "function_call_output", "call_id": "c1", "output": "flood"}
    assert send(model, RESPONSES, [*ASK, call, result]).is_success
    assert all(each in model.script.prompt for each in ("local_shell", "ebb", "flood"))


def test_anthropics_hosted_blocks_are_reported_and_its_summary_is_read(scripted):
    model = scripted("coder")
    hosted = [
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "tides"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []},
        {"type": "mcp_tool_use", "id": "m1", "name": "f", "server_name": "s", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "m1", "content": "done"},
    ]
    summary = {"type": "compaction", "content": "We spoke of ferries."}
    blocks = [summary, *hosted, {"type": "text", "text": "At nine."}]
    response = send(model, MESSAGES, [*ASK, {"role": "assistant", "content": blocks}, *ASK])
    assert ignored(response) == {f"messages.content.{each['type']}" for each in hosted}
    assert "We spoke of ferries.\nAt nine." in model.script.prompt


def test_a_type_that_nobody_defines_is_still_refused(scripted):
    model = scripted("coder")
    assert "mesage" in model.refusal(RESPONSES, input=[{"type": "mesage"}])["message"]
    turns = [{"role": "user", "content": [{"type": "txet"}]}]
    assert "txet" in model.refusal(MESSAGES, messages=turns, max_tokens=9)["message"]
