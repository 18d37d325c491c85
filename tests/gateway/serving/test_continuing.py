"""A reply outlives its replica. Cables between the router and the replicas are cut at will."""

import contextlib
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from backends.cpu.kernels.isa import supported_isas
from tests.support.cable import Cable
from tests.support.file_server import file_server
from tests.support.marks import sweep
from tests.support.pdfs import pdf_of, pdf_part
from tests.support.pictures import disc, file_of, image_part, user
from tests.support.qwen_vl import write_qwen_vl
from tests.support.server import ASK, CHAT, STORY, TEXT, Server, sse_data, wait_until
from tests.support.variants import FILE_CHANGES, SETTING_CHANGES, variant

UPSTREAM = """
[[backends]]
kind = "upstream"
name = "{name}"
served_model_name = "{served}"
model = "{model}"
url = "http://127.0.0.1:{port}"
breaker_failures = 1000
health_seconds = 0.5
"""
LOCAL = '[[backends]]\nmodel = "{}"\nserved_model_name = "{}"\nkv_cache_memory = "64MiB"\n'
CONTINUED = "tidemill_continuations_total"


def router(folder, upstreams):
    keys = "name", "served", "model", "port"
    tables = (UPSTREAM.format(**dict(zip(keys, each, strict=True))) for each in upstreams)
    (folder / "router.toml").write_text("".join(tables))
    return Server("--config", folder / "router.toml")


@pytest.fixture(scope="module")
def tuned(tiny_chat, tmp_path_factory):
    """It differs in one weight."""
    folder = shutil.copytree(tiny_chat, tmp_path_factory.mktemp("tuned") / "model")
    weights = load_file(tiny_chat / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][5, 5] *= 1.01
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def rig(tiny_chat, tuned, tmp_path_factory):
    """The model "twins" has two equal replicas; "strangers" has two that differ."""
    folder = tmp_path_factory.mktemp("rig")
    models = {"left": tiny_chat, "right": tiny_chat, "tuned": tuned}
    (folder / "c.toml").write_text("".join(LOCAL.format(m, name) for name, m in models.items()))
    with Server("--config", folder / "c.toml") as back, Cable(back.port) as cable:
        names = ("twins", "left"), ("twins", "right"), ("strangers", "left"), ("strangers", "tuned")
        with router(folder, [(f"{s}-{m}", s, m, cable.port) for s, m in names]) as front:
            yield front, cable, back


def steady(text):
    """A reply without what differs between two runs of one request."""
    varying = (
        r'"(created(_at)?|completed_at|\w+_duration|\w*cached_tokens|(cache_read_)?input_tokens)"'
    )
    text = re.sub(varying + r':("[^"]*"|\d+)|"timings":\{.*?\}', "", text)
    return re.sub(r"(cmpl-|msg_|resp_|rs_|fc_)\w+|^id: [\w-]+", "", text, flags=re.MULTILINE)


SCHEMA = {"type": "object", "properties": {"loud": {"type": "boolean"}}, "required": ["loud"]}
BELL = [{"type": "function", "function": {"name": "ring", "parameters": SCHEMA}}]
SEEDED = {"max_tokens": 20, "seed": 4, "stream": True, "frequency_penalty": 1}
GREEDY = {"temperature": 0, "stream": True}
REQUESTS = {
    "logprobs": (CHAT, SEEDED | {"messages": ASK, "logprobs": True, "top_logprobs": 2}),
    "tools": (CHAT, SEEDED | {"messages": ASK, "tools": BELL, "tool_choice": "required"}),
    "whole choices": (CHAT, SEEDED | {"messages": ASK, "n": 3, "stream": False, "stop": "the"}),
    "echo": (TEXT, SEEDED | {"prompt": STORY, "echo": True, "logprobs": 1}),
    "session": (TEXT, SEEDED | {"prompt": ["a", "b"], "n": 2, "regex": "[a-f]{9,30}"}),
    "responses": ("/v1/responses", GREEDY | {"input": STORY, "max_output_tokens": 20}),
    "anthropic": ("/v1/messages", GREEDY | {"messages": ASK, "max_tokens": 20}),
    "ollama": ("/api/chat", {"messages": ASK, "options": {"seed": 4, "num_predict": 20}}),
}


@pytest.mark.parametrize("case", sweep(REQUESTS, quick=["logprobs", "tools", "responses"]))
def test_a_reply_that_is_cut_anywhere_goes_on_unchanged(rig, case):
    (front, cable, _), (path, body) = rig, REQUESTS[case]

    def reply(*cuts):
        cable.cut_after(*cuts)
        session = {"X-Session-Id": f"s{sum(cuts)}-{len(cuts)}"} if case == "session" else {}
        response = front.asking("twins").send(path, session, **body)
        assert response.status_code == 200, response.text
        return steady(response.text)

    whole, events = reply(), cable.events
    before = front.metric(CONTINUED, outcome="continued")
    for cut in range(1, events - 1, 2):
        assert reply(cut) == whole
    assert reply(2, 4, 6) == whole
    assert front.metric(CONTINUED, outcome="continued") - before == (events - 1) // 2 + 3


def test_without_a_seed_it_goes_on_with_the_same_noise_and_generates_nothing_twice(rig):
    front, cable, back = rig
    cable.cut_after(300)
    body = {"prompt": STORY, "max_tokens": 320, "ignore_eos": True}
    got = front.asking("twins").complete(**body, temperature=1)["text"]
    first, second = (json.loads(each)["resume"] for each in cable.bodies[-2:])
    assert (first["token_ids"], len(second["token_ids"][0])) == ([], 300)
    assert got == back.asking("left").complete(**body, temperature=1, seed=first["seed"])["text"]
    before = back.metric("vllm:generation_tokens_total")
    back.asking("left").post(TEXT, **body, resume=second)
    assert back.metric("vllm:generation_tokens_total") - before == 21


def test_a_replica_with_other_weights_is_never_asked(rig):
    front, cable, back = rig
    digests = [each["weights_digest"] for each in back.http.get("/v1/runtime").json()["backends"]]
    assert digests[0] == digests[1] != digests[2]
    assert [each["exact"] for each in front.http.get("/v1/models").json()["data"]] == [True, False]
    cable.cut_after(5)
    asked, before = len(cable.bodies), front.metric(CONTINUED, outcome="lost")
    *chunks, last = front.asking("strangers").stream(TEXT, prompt=STORY, max_tokens=20)
    assert (len(chunks), "upstream" in last["error"]["message"]) == (5, True)
    assert (len(cable.bodies) - asked, front.metric(CONTINUED, outcome="lost") - before) == (1, 1)


@pytest.fixture(scope="module")
def near_twins(tiny_chat, tmp_path_factory):
    """Each of the router's models has the usual replica, and one that differs in one thing."""
    folder = tmp_path_factory.mktemp("near-twins")
    tables = [LOCAL.format(tiny_chat, "usual")]
    for name in FILE_CHANGES:
        tables.append(LOCAL.format(variant(tiny_chat, folder / name, name), name))
    for name, line in SETTING_CHANGES.items():
        tables.append(f"{LOCAL.format(tiny_chat, name)}{line}\n")
    (folder / "c.toml").write_text("".join(tables))
    with Server("--config", folder / "c.toml") as back, Cable(back.port) as cable:
        upstreams = [
            (f"{change}-{model}", change, model, cable.port)
            for change in (*FILE_CHANGES, *SETTING_CHANGES)
            for model in ("usual", change)
        ]
        with router(folder, upstreams) as front:
            yield front, cable


@pytest.mark.slow
@pytest.mark.parametrize("change", [*FILE_CHANGES, *SETTING_CHANGES])
def test_a_replica_that_differs_in_any_part_of_the_identity_is_no_twin(near_twins, change):
    front, cable = near_twins
    cable.cut_after(5)
    asked = len(cable.bodies)
    # With a seed, since a token that is half a character would give no chunk.
    *chunks, last = front.asking(change).stream(CHAT, messages=ASK, max_tokens=20, seed=1)
    assert (len(chunks), "error" in last, len(cable.bodies) - asked) == (5, True, 1)


@pytest.mark.slow
def test_a_twin_goes_on_only_with_the_same_image(smol_tokenizer, tmp_path):
    write_qwen_vl(tmp_path / "seer", smol_tokenizer)
    table = LOCAL.format(tmp_path / "seer", "seer") + 'media.allowed_networks = ["127.0.0.1/32"]'
    (tmp_path / "c.toml").write_text(table)
    with (
        file_server(file_of(disc("red"))) as site,
        Server("--config", tmp_path / "c.toml") as back,
        Cable(back.port) as cable,
        router(tmp_path, [(name, "seer", "seer", cable.port) for name in "ab"]) as front,
    ):
        messages = [user(image_part(f"{site.url}/file"), "What is this?")]
        body = {"messages": messages, "max_tokens": 12, "seed": 1, "stream": True}
        whole = front.send(CHAT, **body).text
        cable.cut_after(5)
        assert steady(front.send(CHAT, **body).text) == steady(whole)
        site.coming = [site.content, file_of(disc("blue"))]
        cable.cut_after(5)
        *chunks, last = sse_data(front.send(CHAT, **body).text)
        assert (len(chunks), "error" in last, site.coming) == (5, True, [])

        # A PDF's text is among the prompt's ids, which the twin is given. Its scans are not.
        messages[0] = user(pdf_part(f"{site.url}/file"))
        site.content = pdf_of("ebb", disc("red"))
        whole = front.send(CHAT, **body).text
        site.coming = [site.content, pdf_of("flood", disc("red"))]
        cable.cut_after(5)
        assert steady(front.send(CHAT, **body).text) == steady(whole)
        site.coming = [site.content, pdf_of("flood", disc("blue"))]
        cable.cut_after(5)
        *chunks, last = sse_data(front.send(CHAT, **body).text)
        assert (len(chunks), "error" in last, site.coming) == (5, True, [])


@pytest.mark.slow
def test_twins_whose_contexts_memory_has_shortened_go_on_as_far_as_both_reach(tiny_chat, tmp_path):
    sizes = {"roomy": "64MiB", "tight": "256KiB"}
    tables = (LOCAL.format(tiny_chat, name).replace("64MiB", size) for name, size in sizes.items())
    (tmp_path / "c.toml").write_text("".join(tables))
    with Server("--config", tmp_path / "c.toml") as back, Cable(back.port) as cable:
        tight = back.http.get("/v1/runtime").json()["backends"][1]["context_length"]
        with router(tmp_path, [(name, "twins", name, cable.port) for name in sizes]) as front:
            body = {"prompt": STORY, "seed": 4, "temperature": 1, "ignore_eos": True}
            for salt in map(str, range(64)):
                reply = front.send(TEXT, **body, max_tokens=20, cache_salt=salt)
                if reply.headers["x-tidemill-backend"] == "roomy":
                    break
            body["cache_salt"] = salt
            cable.cut_after(5)
            assert front.complete(**body, max_tokens=20) == reply.json()["choices"][0]
            cable.cut_after(5)
            *_, last = front.stream(TEXT, **body, max_tokens=tight)
            assert f"the context length is now {tight}" in last["error"]["message"]


@pytest.mark.slow
def test_a_reload_during_the_prefill_does_not_make_another_replica_a_twin(tiny_chat, tmp_path):
    def configure(**temperatures):
        tables = (
            f"{LOCAL.format(tiny_chat, name)}sampling.temperature = {temperature}\n"
            for name, temperature in temperatures.items()
        )
        (tmp_path / "c.toml").write_text("".join(tables))

    def reload_and_await_probes():
        cable.before_body = None
        configure(left=0.9, right=0.9)
        back.reload()
        probes = cable.probes
        wait_until(lambda: cable.probes >= probes + 6)

    configure(left=0.3, right=0.3)
    with Server("--config", tmp_path / "c.toml") as back, Cable(back.port) as cable:
        upstreams = [(name, "twins", name, cable.port) for name in ("left", "right")]
        with router(tmp_path, upstreams) as front:
            identity = back.http.get("/v1/models").json()["data"][0]["identity"]
            cable.before_body = reload_and_await_probes
            cable.cut_after(5)
            reply = front.send(TEXT, prompt=STORY, max_tokens=20, seed=1, stream=True)
            assert reply.headers["x-tidemill-identity"] == identity
            assert "error" in sse_data(reply.text)[-1]
            assert len(cable.bodies) == 1


def test_a_fault_that_comes_again_at_the_same_place_ends_the_reply(rig):
    front, cable, _ = rig
    cable.cut_after(5, 5, 5)
    asked = len(cable.bodies)
    *chunks, last = front.asking("twins").stream(TEXT, prompt=STORY, max_tokens=20)
    assert (len(chunks), "error" in last, len(cable.bodies) - asked) == (5, True, 2)


@pytest.mark.slow
def test_killing_or_draining_each_replica_in_turn_loses_and_changes_nothing(smol, tmp_path):
    isas = [isa.name for isa in supported_isas()]
    isas = isas[0], "avx2" if "avx2" in isas[1:] else isas[-1]

    def body(number):
        fields = {"logprobs": True, "top_logprobs": 2} if number % 2 else {"n": 2}
        fields |= {"session_id": f"{len(rounds)}-{number}"} if number < 3 else {}
        messages = [{"role": "user", "content": f"Tell story number {number}."}]
        return fields | {"messages": messages, "max_tokens": 60, "ignore_eos": True, "seed": number}

    def replica(model, isa, port=None):
        flags = "--served-model-name", "m", "--threads", 1, "--kv-cache-memory", "512MiB"
        flags += "--instruction-set", isa, "--drain-seconds", 0
        return stack.enter_context(Server(model, *flags, port=port))

    def stream(number):
        events = sse_data(front.send(CHAT, stream=True, **body(number)).text)
        return sorted((each["choices"] for each in events), key=lambda each: each[0]["index"])

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        replicas, rounds = [replica(smol, isa) for isa in isas], []
        upstreams = [(f"r{n}", "m", "m", each.port) for n, each in enumerate(replicas)]
        front = stack.enter_context(router(tmp_path, upstreams))
        rounds.append(list(pool.map(stream, range(8))))
        for index, end in ((0, "kill"), (1, "kill"), (0, "terminate")):
            victim, moved = replicas[index], front.metric(CONTINUED)
            enough = victim.metric("vllm:generation_tokens_total") + 60
            replies = pool.map(stream, range(8))
            wait_until(lambda v=victim, n=enough: v.metric("vllm:generation_tokens_total") > n)
            getattr(victim.process, end)()
            rounds.append(list(replies))
            assert rounds[-1] == rounds[0]
            assert front.metric(CONTINUED, outcome="continued") > moved
            victim.process.wait(30)
            replicas[index] = replica(smol, isas[index], victim.port)
            wait_until(lambda: front.metric("tidemill_backend_ready") == 2)


@pytest.mark.slow
def test_a_replica_that_is_not_loaded_when_probed_hands_over_and_takes_over(tiny_chat, tmp_path):
    """A replica that is starting lists its model as these lazy ones do."""
    lazy = LOCAL + "lazy = true\nkeep_alive = 0\n"
    (tmp_path / "c.toml").write_text("".join(lazy.format(tiny_chat, n) for n in ("left", "right")))
    body = {"prompt": STORY, "max_tokens": 20, "ignore_eos": True, "seed": 4, "temperature": 1}

    def are_unloaded():
        return not any("exact" in each for each in back.http.get("/v1/models").json()["data"])

    with Server("--config", tmp_path / "c.toml") as back, Cable(back.port) as cable:
        upstreams = [(name, "twins", name, cable.port) for name in ("left", "right")]
        with router(tmp_path, upstreams) as front:
            # A reply is all that can tell the router an identity. Salts spread them over both.
            served = set()
            for salt in range(64):
                reply = front.send(TEXT, **body, cache_salt=str(salt))
                served.add(reply.headers["x-tidemill-backend"])
                if len(served) == 2:
                    break
            assert all("resume" in json.loads(each) for each in cable.bodies)
            wait_until(are_unloaded)
            probes = cable.probes
            wait_until(lambda: cable.probes >= probes + 4)
            cable.cut_after(5)
            assert front.complete(**body)["text"] == reply.json()["choices"][0]["text"]
            assert front.metric(CONTINUED, outcome="continued") == 1


@pytest.mark.slow
def test_a_model_that_loads_as_inexact_answers_and_is_no_twin(tiny_chat, tmp_path):
    (tmp_path / "c.toml").write_text(
        LOCAL.format(tiny_chat, "m") + 'lazy = true\nkind = "transformers"\n'
    )
    with (
        Server("--config", tmp_path / "c.toml") as back,
        router(tmp_path, [("only", "m", "m", back.port)]) as front,
    ):
        reply = front.send(TEXT, prompt=STORY, max_tokens=5, ignore_eos=True)
        assert reply.json()["usage"]["completion_tokens"] == 5
        assert "x-tidemill-identity" not in reply.headers
