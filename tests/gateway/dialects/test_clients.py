"""Requests as clients of other servers send them."""

import gzip
import json
import re
import shutil
import socket
import subprocess

import pytest

from tests.support.server import ASK, CHAT, STORY, TEXT, Server

SEVEN = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"]} | {
    "additionalProperties": False
}


@pytest.fixture
def short(variants):
    return variants("short")


def ignored(server, path=CHAT, **fields):
    response = server.send(path, **fields)
    assert response.status_code == 200, response.text
    return set(filter(None, response.headers.get("x-tidemill-ignored", "").split(", ")))


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("is_split", [False, True])
def test_an_offer_of_http2_is_declined_and_keeps_the_body(server, is_chunked, is_split):
    body = json.dumps({"prompt": "A tide mill"}).encode()
    framing = b"Transfer-Encoding: chunked" if is_chunked else b"Content-Length: %d" % len(body)
    head = (
        b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\n"
        b"Upgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n%b\r\n" % framing
    )
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if is_chunked else body
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        if is_split:
            connection.sendall(head + b"Expect: 100-continue\r\n\r\n")
            assert connection.recv(99).startswith(b"HTTP/1.1 100")
        connection.sendall((b"" if is_split else head + b"\r\n") + body + head + b"\r\n" + body)
        received = b""
        while received.count(b'"count":3') < 2:
            more = connection.recv(9999)
            assert more, received
            received += more
            assert b"error" not in received


JAVA = """
import java.net.URI;
import java.net.http.*;

class Ask {
    public static void main(String[] given) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(given[0]))
            .POST(HttpRequest.BodyPublishers.ofString(given[1])).build();
        var client = HttpClient.newHttpClient();
        for (int turn = 0; turn < 2; turn++)
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""


@pytest.mark.slow
def test_javas_client_gets_an_answer(server, tmp_path):
    if not shutil.which("javac"):
        pytest.skip("no JDK is installed")
    (source := tmp_path / "Ask.java").write_text(JAVA)
    request = {"messages": ASK, "max_tokens": 4, "temperature": 0}
    command = ["java", source, server.url + CHAT, json.dumps(request)]
    lines = subprocess.run(
        command, capture_output=True, check=True, timeout=120
    ).stdout.splitlines()
    expected = server.post(CHAT, **request)["choices"]
    assert [json.loads(line)["choices"] for line in lines] == [expected] * 2


def test_a_compressed_body_gets_415(quick):
    body = gzip.compress(b'{"prompt": "a"}')
    response = quick.http.post(TEXT, content=body, headers={"content-encoding": "GZIP"})
    assert (response.status_code, response.headers["accept-encoding"]) == (415, "identity")
    assert quick.send("/tokenize", {"content-encoding": "Identity"}, prompt="a").status_code == 200


def test_minus_one_asks_for_a_random_seed_and_for_no_limit(short):
    assert len({short.complete(seed=-1, temperature=1)["text"] for _ in range(3)}) == 3
    endless = {"prompt": [5] * 470, "ignore_eos": True}
    for name in ("max_tokens", "n_predict"):
        assert short.post(TEXT, **endless, **{name: -1})["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"repeat_penalty": 0.1, "repeat_last_n": -1}, {"repetition_penalty": 0.1}),
        ({"guided_json": json.dumps(SEVEN)}, {"structured_outputs": {"json": SEVEN}}),
        ({"json_schema": SEVEN}, {"structured_outputs": {"json": SEVEN}}),
        (
            {"response_format": {"type": "json_object", "schema": SEVEN}},
            {"structured_outputs": {"json": SEVEN}},
        ),
        ({"guided_regex": "ab"}, {"structured_outputs": {"regex": "ab"}}),
        ({"guided_choice": ["ab"]}, {"structured_outputs": {"choice": ["ab"]}}),
        ({"guided_grammar": 'root ::= "ab"'}, {"structured_outputs": {"regex": "ab"}}),
        ({"grammar": 'root ::= "ab"'}, {"structured_outputs": {"regex": "ab"}}),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_other_servers_names_are_honoured(tiny_server, theirs, ours):
    short = tiny_server("short")
    assert short.complete(**theirs) == short.complete(**ours) != short.complete()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n_predict": 3, "max_tokens": 4}, "max_tokens and n_predict disagree"),
        ({"dry_multiplier": 0.8, "dry_base": 0.5}, "dry_base must be at least 1"),
        ({"dry_sequence_breakers": '["a", ""]'}, "each of 1 to 40 characters"),
        ({"dry_sequence_breakers": "[a"}, "dry_sequence_breakers"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "disagree"),
        ({"no_repeat_ngram_size": 3}, "use repetition_penalty"),
        ({"repetition_penalty_range": 64}, "use repeat_last_n"),
        ({"logprobs_mode": "processed_logits"}, "raw"),
        ({"logprob_token_ids": [5]}, "use token_ids_logprob"),
        ({"lora_request": {"lora_name": "a"}}, "--lora-modules"),
        ({"return_hidden_states": True}, "use logprobs"),
        ({"repeat_last_n": -2}, "repeat_last_n must be"),
        ({"guided_regex": "a", "grammar": 'root ::= "a"'}, "only one"),
        ({"suffix": "a"}, "fill-in-the-middle"),
    ],
)
def test_a_refusal_names_what_works(short, fields, cause):
    assert cause in short.refusal(TEXT, prompt=STORY, **fields)["message"]


@pytest.mark.parametrize("how", [{}, {"stream": True}, {"stream": True, "session_id": "hints"}])
def test_hints_and_unknown_fields_are_reported_at_any_depth(short, how):
    cached = {"cache_control": {"type": "ephemeral"}}
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    fields = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a", **cached}], "mood": 1}
        ],
        "tools": [
            {"type": "function", "function": {"name": "f", "parameters": parameters}, **cached}
        ],
        "reasoning_effort": "high",
        "verbosity": "low",
        "service_tier": "auto",
        "stream_options": {"colour": 1},
        "chat_template_kwargs": {"tone": "dry"},
        "moon\r\nphase, é": "full",
        "": 1,
    }
    assert ignored(short, max_tokens=1, **fields, **how) == {
        *("messages.content.cache_control", "messages.mood", "tools.cache_control"),
        *("tools.f.uniqueItems", "reasoning_effort", "verbosity", "stream_options.colour"),
        *("chat_template_kwargs.tone", "moon%0D%0Aphase%2C%20%C3%A9", '""'),
    }


def test_the_header_is_absent_or_short(short):
    assert not ignored(short, messages=ASK, max_tokens=1, user="a", store=False)
    names = ignored(short, messages=ASK, max_tokens=1, **{f"{n}{'é' * 200}": 1 for n in range(999)})
    assert "..." in names
    assert len(", ".join(names)) < 2048


def test_the_defaults_of_sglangs_client_are_accepted(short):
    defaults = {
        **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True),
        **dict.fromkeys(("stop_token_ids", "stop_regex", "regex", "json_schema")),
        "max_new_tokens": 2,
        "min_new_tokens": 0,
        "n": 1,
        "stop": [],
        "top_k": -1,
    }
    reported = ignored(short, "/generate", text="a", sampling_params=defaults | {"moon": 1})
    assert reported == {"sampling_params.spaces_between_special_tokens", "sampling_params.moon"}
    error = short.refusal("/generate", text="a", sampling_params={"stop_regex": "a+"})
    assert "use stop" in error["message"]


@pytest.mark.parametrize(("path", "prompt"), [(CHAT, {"messages": ASK}), (TEXT, {"prompt": STORY})])
def test_token_ids_come_where_vllm_puts_them(short, path, prompt):
    request = prompt | {"max_tokens": 5, "seed": 1, "return_token_ids": True}
    whole, chunks = short.post(path, **request), short.stream(path, **request)
    for reply in (whole, chunks[0]):
        holder = reply if path == CHAT else reply["choices"][0]
        assert holder["prompt_token_ids"] == short.post("/tokenize", **prompt)["tokens"]
    ids = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert (ids, len(ids)) == (whole["choices"][0]["token_ids"], 5)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": "<|im_start|>"}, ("", "stop", 1)),
        ({"stop": "<|im_start|>", "include_stop_str_in_output": True}, ("<|im_start|>", "stop", 1)),
        ({"stop": "<|im_start|>" * 2}, ("", "stop", 2)),
        ({"stop": "<|im_start|>user"}, ("", "length", 4)),
    ],
)
def test_a_control_token_works_as_a_stop_string(short, fields, expected):
    choice = short.complete(max_tokens=4, logit_bias={"1": 100}, return_token_ids=True, **fields)
    assert (choice["text"], choice["finish_reason"], len(choice["token_ids"])) == expected


def test_thinking_and_refusal_parts_may_come_back(short):
    def prompt(content):
        messages = [*ASK, {"role": "assistant", "content": content}, *ASK]
        return short.post("/tokenize", messages=messages)["tokens"]

    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "a"}
    assert prompt([thinking, {"type": "refusal", "refusal": "No."}]) == prompt("No.")


def test_a_schema_covers_the_continued_text(short):
    messages = [*ASK, {"role": "assistant", "content": '{"a":', "prefix": True}]
    reply = short.post(CHAT, messages=messages, guided_json=SEVEN)
    assert reply["choices"][0]["message"]["content"] == " 7}"


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_max_tokens_is_a_ceiling(short, variants, field):
    limit = {field: 32000, "ignore_eos": True}
    for reply in (short.post(CHAT, messages=ASK, **limit), short.post(TEXT, prompt="a", **limit)):
        assert reply["usage"]["total_tokens"] == 512
        assert reply["choices"][0]["finish_reason"] == "length"
    assert short.refusal(TEXT, prompt=[5] * 512, **limit)["code"] == "context_length_exceeded"
    assert variants("capped").post(CHAT, messages=ASK, **limit)["usage"]["completion_tokens"] == 32


def test_max_new_tokens_is_a_ceiling(variants):
    params = {"max_new_tokens": 32000, "ignore_eos": True}
    reply = variants("short").post("/generate", input_ids=[5] * 500, sampling_params=params)
    assert reply["meta_info"]["completion_tokens"] == 12


def test_the_operator_can_have_too_many_tokens_refused(variants):
    error = variants("unclamped").refusal(CHAT, messages=ASK, max_tokens=32000)
    assert "clamp_max_tokens" in error["message"]


@pytest.mark.slow
def test_smollm3_chooses_a_tool_and_answers_from_its_result():
    parameters = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    }
    function = {"name": "high_tide", "description": "Today's high tide.", "parameters": parameters}
    flags = ("--quantization", "q8_0", "--max-model-len", 2048, "--kv-cache-memory", "512MiB")
    with Server("HuggingFaceTB/SmolLM3-3B", *flags) as server:
        for thinks in (False, True):
            request = {
                "messages": [{"role": "user", "content": "When is high tide in Brest today?"}],
                "tools": [{"type": "function", "function": function}],
                "enable_thinking": thinks,
                "temperature": 0,
                "max_tokens": 400,
            }
            [choice] = server.post(CHAT, **request)["choices"]
            print(choice)
            [call] = choice["message"]["tool_calls"]
            assert json.loads(call["function"]["arguments"]) == {"city": "Brest"}
            assert ("reasoning" in choice["message"]) == thinks
            result = {"role": "tool", "tool_call_id": call["id"], "content": '{"time": "16:20"}'}
            request["messages"] += [choice["message"], result]
            [choice] = server.post(CHAT, **request)["choices"]
            print(choice)
            assert choice["finish_reason"] == "stop"
            assert re.search("(16|4):20", choice["message"]["content"])
            assert "think>" not in choice["message"]["content"]
