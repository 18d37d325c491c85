"""`tidemill verify replies`, on what a real model wrote under load."""

import copy
import json
import re

import pytest

from tests.support.server import CHAT, TEXT, run_tidemill

pytestmark = pytest.mark.slow

WORDS = {"type": "array", "items": {"type": "string", "maxLength": 60}, "minItems": 60}
SCHEMA = {"type": "object", "properties": {"boats": WORDS}, "required": ["boats"]}
TOOL = {"type": "function", "function": {"name": "register", "parameters": SCHEMA, "strict": True}}
ASK = [{"role": "user", "content": "Name many boats, and say a few words about each."}]
LONG = {"max_tokens": 500, "temperature": 0.8}
ROWS = {
    "story": (CHAT, LONG | {"messages": ASK, "ignore_eos": True}),
    "call": (CHAT, LONG | {"messages": ASK, "tools": [TOOL], "tool_choice": "required"}),
    "schema": (CHAT, LONG | {"messages": ASK, "structured_outputs": {"json": SCHEMA}}),
    "echo": (TEXT, {"prompt": ["Ebb", "Flood"], "n": 2, "echo": True, "logprobs": 2}),
    "response": ("/v1/responses", {"input": "Name a boat.", "max_output_tokens": 24}),
}


@pytest.fixture(scope="module")
def recorded(smol, tmp_path_factory):
    """The file of requests, and their replies by name."""
    folder = tmp_path_factory.mktemp("replies")
    rows = [{"custom_id": name, "url": url, "body": body} for name, (url, body) in ROWS.items()]
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = run_tidemill("run-batch", smol, "-i", folder / "in.jsonl", "-o", folder / "out.jsonl")
    assert done.returncode == 0, done.stderr
    replies = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    return folder / "in.jsonl", {reply["custom_id"]: reply for reply in replies}


def body_of(reply):
    return reply["response"]["body"]


def verify(model, requests, replies, *flags):
    path = requests.with_name("checked.jsonl")
    # As Notepad would save it.
    path.write_text("\r\n\r\n".join(map(json.dumps, replies)), "utf-8-sig")
    done = run_tidemill(
        "verify", "replies", model, "--requests", requests, "--replies", path, *flags
    )
    return done.returncode, done.stdout or done.stderr


def test_true_replies_verify_on_the_portable_instruction_set(smol, recorded):
    requests, replies = recorded
    assert body_of(replies["story"])["usage"]["completion_tokens"] == 500
    assert body_of(replies["call"])["choices"][0]["message"]["tool_calls"]
    outcome = verify(smol, requests, reversed(replies.values()), "--instruction-set", "portable")
    assert outcome == (0, "5 true, 0 false, 0 not checked.\n")


def test_edits_are_caught_at_their_token(smol, smol_tokenizer, recorded):
    requests, replies = recorded[0], copy.deepcopy(recorded[1])
    echo = body_of(replies["echo"])["choices"][3]
    tokens = echo["logprobs"]["tokens"]
    generated = body_of(recorded[1]["echo"])["choices"][3]["logprobs"]["text_offset"]
    prompt_tokens = len(smol_tokenizer.encode("Flood"))
    echo["text"] = (
        echo["text"][: generated[prompt_tokens]] + "\x07" + "".join(tokens[prompt_tokens:])
    )
    [call, *_] = body_of(replies["call"])["choices"][0]["message"]["tool_calls"]
    call["function"]["arguments"] = call["function"]["arguments"].replace("boats", "goats", 1)
    body_of(replies["response"])["usage"]["output_tokens"] += 1
    del replies["story"], replies["schema"]
    code, said = verify(smol, requests, replies.values())
    assert code == 1
    assert re.search(r"line 1, 'call': false: at token \d+ of choice 0 it has 'goats", said)
    assert "'echo': false: at token 1 of choice 3 it has '\\x07" in said
    assert "'response': false: 'body.usage.output_tokens' is" in said


def test_a_cheaper_quantisation_is_caught_even_with_a_forged_receipt(smol, recorded, tmp_path):
    requests, replies = recorded
    story = tmp_path / "in.jsonl"
    story.write_text(requests.read_text().splitlines()[0].replace("500", "150"))
    run_tidemill("run-batch", smol, "-q", "q4_0", "-i", story, "-o", tmp_path / "out.jsonl")
    honest = json.loads((tmp_path / "out.jsonl").read_text())
    forged = copy.deepcopy(honest)
    body_of(forged)["receipt"]["identity"] = body_of(replies["story"])["receipt"]["identity"]
    code, said = verify(smol, story, [honest, forged])
    first, second, _ = said.splitlines()
    assert code == 1
    assert re.search(r"false: at token \d+ .*made with other fingerprint \(.*q4_0", first)
    assert re.search(r"false: at token \d+ .*its receipt has another reply", second)


def test_other_weights_are_false_and_other_flags_cannot_be_checked(smol, tiny_chat, recorded):
    requests, replies = recorded
    short = [replies["response"]]
    code, said = verify(tiny_chat, requests, short)
    assert (code, "weights" in said) == (1, True)
    bare = copy.deepcopy(replies["response"])
    del body_of(bare)["receipt"]
    rows = [*short, bare, replies["echo"] | {"custom_id": "stray"}, [1]]
    code, said = verify(smol, requests, rows, "--max-model-len", 1000)
    assert code == 2
    for cause in ("other context_length", "no receipt", "no valid request", "no row of a batch"):
        assert cause in said
    assert verify(requests.with_name("missing"), requests, short)[0] == 2
    assert verify(smol, requests, [])[0] == 2


def test_a_backend_that_is_not_exact_calls_no_reply_false(tiny_chat, tmp_path):
    config = tmp_path / "tidemill.toml"
    config.write_text(f'[[backends]]\nkind = "transformers"\nmodel = "{tiny_chat}"\n')
    body = {"prompt": "Ebb", "max_tokens": 2, "logprobs": 0}
    requests = tmp_path / "in.jsonl"
    requests.write_text(json.dumps({"custom_id": "a", "url": TEXT, "body": body}))
    run_tidemill("run-batch", "--config", config, "-i", requests, "-o", tmp_path / "out.jsonl")
    reply = json.loads((tmp_path / "out.jsonl").read_text())
    # As another batch size or processor would.
    body_of(reply)["choices"][0]["logprobs"]["token_logprobs"][0] += 1e-6
    code, said = verify(f"--config={config}", requests, [reply])
    assert (code, "this backend's bits may vary" in said) == (2, True)


def test_dropped_doubled_and_failed_rows_are_told(smol, recorded):
    requests, replies = recorded
    failed = {"custom_id": "call", "response": None, "error": {"code": "batch_cancelled"}}
    code, said = verify(smol, requests, [replies["echo"], failed, replies["echo"]])
    doubled, errors, dropped, summary = said.splitlines()
    assert doubled == "line 5, 'echo': not checked: line 1 answers the same request"
    assert errors.endswith("passed over: 1.")
    assert "neither a reply nor an error: 3, first 'story'" in dropped
    assert (code, summary) == (2, "1 true, 0 false, 4 not checked.")


def test_a_receipt_must_be_true_and_the_one_that_was_asked_for(smol, recorded, tmp_path):
    true = recorded[1]["echo"]
    receipt = body_of(true)["receipt"]
    asked = {"same": receipt, "other": receipt | {"seed": 1}, "date": None, "parts": None}
    asked["deep"] = None
    url, body = ROWS["echo"]
    rows = [
        {"custom_id": name, "url": url, "body": body | {"receipt": asked[name]}} for name in asked
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    replies = {name: copy.deepcopy(true) | {"custom_id": name} for name in asked}
    body_of(replies["date"])["receipt"]["date"] = "1999-01-01"
    body_of(replies["parts"])["receipt"]["parts"]["weights"] = "ffffff"
    body_of(replies["deep"])["choices"] = "DEEP"
    path = tmp_path / "out.jsonl"
    text = "\n".join(map(json.dumps, replies.values()))
    path.write_text(text.replace('"DEEP"', "[" * 1010 + "]" * 1010))
    done = run_tidemill(
        "verify", "replies", smol, "--requests", tmp_path / "in.jsonl", "--replies", path
    )
    assert done.stdout.splitlines() == [
        "line 2, 'other': false: it is not the reply on the request's own receipt",
        "line 3, 'date': false: its receipt has another date",
        "line 4, 'parts': false: its receipt has another list of parts",
        "line 5, 'deep': not checked: it is nested too deeply",
        "1 true, 3 false, 1 not checked.",
    ]
