"""Every reply has a receipt, and a request with one gives that reply again or a 409."""

import json
import os
import re
import shutil
import subprocess
import sys
from datetime import datetime
from functools import partial
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from backends.chat.templates.clock import NOW, stopped_at
from backends.chat.templates.go.template import GoTemplate
from backends.offline.transcribing import audio_file
from tests.support.models import EMBEDDER, SMOL_COMMIT
from tests.support.server import ASK, CHAT, TEXT, Server
from tidemill import Engine, RequestError

MANUAL = Path(__file__).parents[2] / "docs/stable-tests.md"
OPTIONS = {"num_predict": 6}
BODIES = {
    CHAT: {"messages": ASK, "max_tokens": 6, "n": 2},
    TEXT: {"prompt": ["High tide", "Low tide"], "max_tokens": 6},
    "/v1/messages": {"messages": ASK, "max_tokens": 6},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16, "store": False},
    "/api/chat": {"messages": ASK, "options": OPTIONS},
    "/api/generate": {"prompt": "Hi", "options": OPTIONS},
    "/completion": {"prompt": ["High tide", "Low tide"], "n_predict": 6},
    "/generate": {"text": ["High", "Low"], "sampling_params": {"max_new_tokens": 6, "n": 2}},
}
DECIDE = "/v1/systemone"
QUESTION = {"state": "Ebb", "questions": {"low": {"type": "noul", "instructions": "Low?"}}}
DATED = "{{ strftime_now('%d %B %Y') }}{% for each in messages %}{{ each.content }}{% endfor %}"


def receipts_in(node):
    if isinstance(node, list):
        return [receipt for item in node for receipt in receipts_in(item)]
    if isinstance(node, dict):
        return [node["receipt"]] if "receipt" in node else receipts_in(list(node.values()))
    return []


def events_of(response):
    assert response.status_code == 200, response.text
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    return [json.loads(line) for line in lines if line.startswith("{")]


@pytest.fixture
def server(tiny_server):
    return tiny_server("plain")


@pytest.mark.parametrize("path", BODIES)
def test_an_unseeded_reply_comes_again_whole_and_as_a_stream(server, path):
    body = BODIES[path] | {"stream": False}
    first = receipts_in(server.post(path, **body))
    assert first
    assert receipts_in(server.post(path, **body)) != first
    assert all(len(json.dumps(receipt)) < 700 for receipt in first)
    again = server.send(path, receipt=first, **body)
    assert receipts_in(again.json()) == first
    assert "receipt" not in again.headers.get("x-tidemill-ignored", "")
    events = events_of(server.send(path, receipt=first, **body | {"stream": True}))
    assert sorted(map(str, receipts_in(events))) == sorted(map(str, first))
    assert receipts_in(events[-2:])


def test_the_receipt_gives_the_seed_and_the_defaults(server):
    reply = server.post(CHAT, messages=ASK, max_tokens=8, top_k=50)
    receipt = reply["receipt"]
    assert (receipt["version"], receipt["settings"]) == (1, {"temperature": 1.0, "top_k": 50})
    seeded = server.post(CHAT, messages=ASK, max_tokens=8, top_k=50, seed=receipt["seed"])
    assert (seeded["choices"], seeded["receipt"]) == (reply["choices"], receipt)
    assert "seed" not in server.post(CHAT, messages=ASK, max_tokens=8, temperature=0)["receipt"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"temperature": 0.5}, "temperature"),
        ({"seed": 1}, "seed"),
        ({"prompt": "Neap tide"}, "prompt"),
        ({"max_tokens": 3}, "reply"),
        ({"model": "short"}, "context_length"),
    ],
    ids=str,
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_409_names_what_differs(server, change, cause, stream):
    body = {"prompt": "High tide", "max_tokens": 6}
    receipt = server.post(TEXT, **body)["receipt"]
    error = server.refusal(TEXT, 409, receipt=receipt, stream=stream, **body | change)
    assert error["code"] == "receipt_mismatch"
    assert error["message"].endswith(f"what differs: {cause}")


def test_real_clients_do_not_have_a_mismatch_generated_again(server):
    receipt = server.post(CHAT, messages=ASK, max_tokens=2)["receipt"]
    body = {"model": "plain", "messages": ASK, "max_tokens": 1, "extra_body": {"receipt": receipt}}
    sent = []
    hooks = {"request": [sent.append]}
    http = openai.DefaultHttpxClient(event_hooks=hooks)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=http)
    with client, pytest.raises(openai.ConflictError):
        client.chat.completions.create(**body)
    http = anthropic.DefaultHttpxClient(event_hooks=hooks)
    client = anthropic.Anthropic(base_url=server.url, api_key="none", http_client=http)
    with client, pytest.raises(anthropic.ConflictError):
        client.messages.create(**body)
    assert len(sent) == 2


def test_a_malformed_receipt_gets_400(server):
    receipt = server.post(TEXT, prompt="Hi", max_tokens=1)["receipt"]
    changes = {"version": 2}, {"seed": "1"}, {"date": "soon"}, {"parts": []}, {"reply": None}
    for bad in ("text", [], [receipt] * 2, *(receipt | change for change in changes)):
        assert server.refusal(TEXT, prompt="Hi", receipt=bad)["param"] == "receipt"


@pytest.mark.slow
def test_the_date_comes_again_and_passes_through_a_router(tiny_chat, tmp_path):
    model = shutil.copytree(tiny_chat, tmp_path / "model")
    (model / "chat_template.jinja").write_text(DATED)
    body = {"messages": ASK, "max_tokens": 6, "n": 2}
    # A day apart, wherever the test runs.
    with Server(model, "-a", "m", env={"TZ": "WEST+12"}) as yesterday:
        first = yesterday.post(CHAT, **body)
        decided = yesterday.post(DECIDE, **QUESTION)
    with Server(model, "-a", "m", env={"TZ": "EAST-12"}) as replica:
        config = tmp_path / "router.toml"
        config.write_text(
            f'[[backends]]\nkind = "upstream"\nmodel = "m"\nurl = "{replica.url}/v1"\n'
        )
        today = replica.post(CHAT, seed=first["receipt"]["seed"], **body)["receipt"]
        assert today["prompt"] != first["receipt"]["prompt"]
        with Server("--config", config) as router:
            for server in (replica, router):
                again = server.post(CHAT, receipt=first["receipt"], **body)
                assert (again["choices"], again["receipt"]) == (first["choices"], first["receipt"])
                assert server.post(DECIDE, receipt=decided["receipt"], **QUESTION) == decided
            routed = router.post(CHAT, **body)
            assert (
                replica.post(CHAT, receipt=routed["receipt"], **body)["choices"]
                == routed["choices"]
            )


@pytest.mark.parametrize("form", ["%d %b %Y", "%B %-d, %Y", "%H:%M on %A", "100%% %%d%j%%", ""])
def test_a_jinja_template_sees_the_time_that_it_is_given(form):
    now = datetime(2024, 3, 1, 7, 5)
    source, clock = stopped_at(now, f"  {{% set day = strftime_now('{form}') %}}[{{{{ day }}}}]")
    [prompt], _ = render_jinja_template([ASK], chat_template=source, **{NOW: clock})
    assert prompt == f"[{now.strftime(form)}]"


def test_a_go_template_sees_the_date_that_it_is_given():
    template = GoTemplate("{{ currentDate }} {{ yesterdayDate }} {{ .Prompt }}")
    prompt = template.render(ASK, datetime(2024, 3, 1), add_generation_prompt=True)
    assert prompt.startswith("2024-03-01 2024-02-29 ")


@pytest.mark.slow
def test_an_engine_repeats_results_and_names_the_hubs_commit(smol, tiny_chat):
    prompts, sampling = ["High tide", "Low tide"], {"max_new_tokens": 6, "n": 2}
    with Engine(smol) as engine:
        first = engine.generate(prompts, sampling)
        receipts = receipts_in(first)
        assert {receipt["revision"] for receipt in receipts} == {SMOL_COMMIT}
        again = engine.generate(prompts, sampling, receipt=receipts)
        assert [each["text"] for each in again] == [each["text"] for each in first]
        with pytest.raises(RequestError, match="what differs: prompt"):
            engine.generate(prompts[::-1], sampling, receipt=receipts)
    with Engine(tiny_chat) as other, pytest.raises(RequestError, match=r"differs: .*weights"):
        other.generate(prompts, sampling, receipt=receipts)


@pytest.mark.slow
def test_vectors_and_transcripts_have_receipts():
    with Server(EMBEDDER) as server:
        receipt = server.post("/v1/embeddings", input=["ebb", "flood"])["receipt"]
        server.post("/v1/embeddings", input=["ebb", "flood"], receipt=receipt)
        server.refusal("/v1/embeddings", 409, input=["ebb", "neap"], receipt=receipt)
    files = {"file": ("tone.wav", audio_file(np.sin(np.arange(16000) / 9) / 4))}
    with Server("openai/whisper-tiny") as server:
        path = "/v1/audio/transcriptions"
        receipt = server.http.post(path, files=files, data={"temperature": 1}).json()["receipt"]
        fields = {"temperature": 1, "receipt": json.dumps(receipt)}
        assert server.http.post(path, files=files, data=fields).json()["receipt"] == receipt


@pytest.mark.slow
def test_the_manuals_fixture_keeps_a_reply_and_names_a_change(server, tmp_path):
    [conftest] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (tmp_path / "conftest.py").write_text(conftest)
    (tmp_path / "test_it.py").write_text("def test_it(ask): print(f'<{ask(\"Hi\")!a}>')")
    environment = os.environ | {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "none"}
    command = [sys.executable, "-m", "pytest", "-s"]
    run = partial(subprocess.run, command, cwd=tmp_path, env=environment, capture_output=True)
    first, second = (re.search(rb"<['\"].*>", run(check=True).stdout)[0] for _ in range(2))
    assert first == second
    (tmp_path / "conftest.py").write_text(
        conftest.replace("max_tokens=40", "max_tokens=40, top_p=0.5")
    )
    assert b"what differs: top_p" in run().stdout
