"""pull, list and rm, and a server that offers what they show."""

import json
import re

import gguf
import pexpect
import pytest

from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.weights.ollama_store import manifests
from backends.weights.store import suggestion
from tests.support.gguf_files import write_gguf
from tests.support.local import load, run
from tests.support.models import EMBEDDER, SMOL, write_random_model
from tests.support.server import (
    ASK,
    CHAT,
    TEXT,
    TIDEMILL,
    Server,
    environment_with,
    run_tidemill,
    wait_until,
)
from tests.support.stores import empty_stores, put_in_hub_cache, put_in_ollama

SYSTEM = "You keep the mill. " * 5


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    def add_bytes(writer):
        writer.add_tokenizer_model("llama")
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        kinds = gguf.TokenType
        writer.add_token_list([*pieces, *(f"w{n}" for n in range(74))])
        writer.add_token_scores([0.0] * 333)
        specials = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL]
        writer.add_token_types(specials + [kinds.BYTE] * 256 + [kinds.NORMAL] * 74)
        writer.add_chat_template("{% for m in messages %}{{ m.content }}{% endfor %}")

    folder = tmp_path_factory.mktemp("gguf")
    write_gguf(
        path := folder / "mill-F32.gguf", write_random_model(folder, "llama"), change=add_bytes
    )
    return path


@pytest.fixture(scope="module")
def machine(tmp_path_factory, tiny_chat, gguf_file):
    folder = tmp_path_factory.mktemp("machine")
    write_random_model(folder / "other", "olmo", pad_token_id=None)
    tokenizer = tiny_chat.glob("tokenizer*")
    put_in_hub_cache(folder, "weir/other", [*(folder / "other").iterdir(), *tokenizer])
    put_in_hub_cache(folder, "weir/unfinished", [tiny_chat / "config.json"])
    put_in_hub_cache(folder, "weir/mill-GGUF", [gguf_file])
    put_in_hub_cache(folder, "weir/chatty", tiny_chat.iterdir())
    weights, greedy = gguf_file.read_bytes(), json.dumps({"temperature": 0}).encode()
    put_in_ollama(folder, "miller", "latest", model=weights, params=greedy, system=SYSTEM.encode())
    put_in_ollama(folder, "tuned", "1b", model=weights, adapter=b"a")
    return folder


@pytest.fixture(scope="module")
def offering(machine):
    with Server("--kv-cache-memory", "16MiB", "-c", 512, env=empty_stores(machine)) as running:
        yield running


def listed(folder):
    done = run_tidemill("list", env=empty_stores(folder))
    assert done.returncode == 0, done.stderr
    rows = (re.split(r"  +", line) for line in done.stdout.splitlines()[1:])
    return {name: rest for name, *rest in rows}


def test_list_tells_sizes_and_how_each_model_runs(machine, gguf_file):
    rows = listed(machine)
    assert {name: row[1:] for name, row in rows.items()} == {
        "miller:latest": ["Ollama", "fast, exact"],
        "tuned:1b": ["Ollama", "no: Ollama's tuned:1b has a layer that we cannot use: adapter"],
        "weir/chatty": ["Hugging Face", "fast, exact"],
        "weir/mill-GGUF:F32": ["Hugging Face", "fast, exact"],
        "weir/other": ["Hugging Face", "slower, not exact"],
        "weir/unfinished": ["Hugging Face", "no: incomplete; finish it with tidemill pull"],
    }
    size, unit = rows["weir/mill-GGUF:F32"][0].split()
    assert (float(size), unit) == (pytest.approx(gguf_file.stat().st_size / 2**20, abs=0.05), "MiB")


def test_a_server_with_no_model_offers_all_that_run(offering):
    names = {each.id for each in offering.client.models.list()}
    assert names == {"miller:latest", "weir/chatty", "weir/mill-GGUF:F32", "weir/other"}
    assert offering.metric("tidemill_backend_loaded") == 0
    assert offering.post(CHAT, messages=ASK, max_tokens=2)["model"] in names
    assert offering.metric("tidemill_backend_loaded") == 1


def test_ollamas_model_keeps_its_system_prompt_and_parameters(offering, machine):
    def files():
        return {path: path.stat().st_mtime for path in (machine / "ollama").rglob("*")}

    before, primed = files(), [{"role": "system", "content": SYSTEM}, *ASK]
    ollamas = offering.post(CHAT, model="miller", messages=ASK, max_tokens=20)
    plain = offering.asking("weir/mill-GGUF:F32")
    assert (
        ollamas["choices"]
        == plain.post(CHAT, messages=primed, max_tokens=20, temperature=0)["choices"]
    )
    assert files() == before


@pytest.fixture
def ollamas(tmp_path, monkeypatch, gguf_file):
    """Loads a model from a store that has only that one."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))

    def load_with(template=None, chat_template=None, **parameters):
        layers = {"model": gguf_file.read_bytes(), "params": json.dumps(parameters).encode()}
        layers |= {"template": template.encode()} if template else {}
        put_in_ollama(tmp_path, name := f"m{len(manifests())}", "latest", **layers)
        return load(name, skip_tokenizer_init=False, chat_template=chat_template)

    return load_with


def reply_of(model, **sampling):
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, **sampling)
    return run(model, GenerationRequest(["tide"], params))[0]


def test_ollamas_model_has_ollamas_defaults(ollamas, gguf_file):
    usual = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
    with ollamas(repeat_penalty=0.5, repeat_last_n=2) as model:
        replies = [reply_of(model).text, reply_of(model, repetition_penalty=0.5).text]
    with load(gguf_file, skip_tokenizer_init=False) as plain:
        windowed = reply_of(plain, **usual, repeat_penalty=0.5, repeat_last_n=2).text
        whole = reply_of(plain, **usual, repetition_penalty=0.5).text
    assert replies == [windowed, whole]
    assert windowed != whole


def test_ollamas_stop_strings_apply_unless_the_request_has_its_own(ollamas):
    only = {"logit_bias": {300: 100}}
    with ollamas(stop=["w41w41w"]) as model:
        assert reply_of(model, **only).stop_reason == "w41w41w"
        assert reply_of(model, stop=("never",), **only).text == "w41" * 40


def test_a_template_is_run_unless_the_files_own_does_the_same(ollamas, tmp_path):
    pirate = "Answer like a pirate. {{ .Prompt }}"
    (jinja := tmp_path / "own.jinja").write_text("Ahoy. {{ messages[-1].content }}")
    for settings, prompt in {
        (pirate,): "Answer like a pirate. Tide?",
        (pirate, str(jinja)): "Ahoy. Tide?",
        ("{{ .System }}!{{ .Prompt }}",): "Tide?",
    }.items():
        with ollamas(*settings) as model:
            chat = Chat([{"role": "user", "content": "Tide?"}])
            assert model.builder.template.prompt_text(chat).removeprefix("<s>") == prompt


def test_a_request_can_neither_download_nor_name_a_path(offering, machine, tiny_chat):
    before = set((machine / "hub").iterdir())
    for name in (SMOL, str(tiny_chat), "weir/chatty:Q4_0", "../hub"):
        assert offering.refusal(TEXT, 404, model=name, prompt="a")["code"] == "model_not_found"
    assert set((machine / "hub").iterdir()) == before
    assert (
        "did you mean weir/chatty?"
        in offering.refusal(TEXT, 404, model="chaty", prompt="a")["message"]
    )


def test_a_running_server_follows_the_store(offering, machine, tiny_chat):
    put_in_hub_cache(machine, "weir/late", tiny_chat.iterdir())
    wait_until(lambda: offering.status("/v1/models/weir/late") == 200)
    assert offering.asking("weir/late").complete(max_tokens=2)["text"]
    assert run_tidemill("rm", "weir/late", env=empty_stores(machine)).returncode == 0
    wait_until(lambda: offering.status("/v1/models/weir/late") == 404)
    assert offering.status("/v1/models/weir/chatty") == 200


def test_rm_takes_one_type_and_leaves_the_rest(tmp_path, gguf_file):
    (other := tmp_path / "mill-Q8_0.gguf").write_bytes(b"other")
    put_in_hub_cache(tmp_path, "weir/mill-GGUF", [gguf_file, other])
    said = run_tidemill("rm", "WEIR/mill-gguf:f32", env=empty_stores(tmp_path)).stdout
    assert said.splitlines()[1:] == ["  mill-F32.gguf"]
    assert [path.read_bytes() for path in tmp_path.glob("hub/*/blobs/*")] == [b"other"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rm", "miller"], "use ollama rm"),
        (["rm", "weir/chaty"], "did you mean weir/chatty?"),
        (["serve", "weir/chaty", "--port", 0], "did you mean weir/chatty?"),
    ],
)
def test_a_wrong_name_is_explained(machine, arguments, cause):
    done = run_tidemill(*arguments, env=empty_stores(machine) | {"HF_HUB_OFFLINE": "1"})
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


def test_a_suggestion_needs_neither_owner_nor_tag_and_is_not_far_fetched():
    names = [SMOL, "llama3.2:3b"]
    assert suggestion("smollm2-135m-instruct", names) == f"; did you mean {SMOL}?"
    assert suggestion("lama3.2", names) == "; did you mean llama3.2:3b?"
    assert suggestion("gpt-4o", names) == ""


@pytest.mark.slow
def test_a_model_is_pulled_listed_and_removed(tmp_path):
    shown, status = pexpect.run(
        f"{TIDEMILL} pull {EMBEDDER}",
        env=environment_with(empty_stores(tmp_path) | {"HF_HUB_DISABLE_PROGRESS_BARS": "0"}),
        withexitstatus=True,
        encoding="utf-8",
        timeout=300,
    )
    assert status == 0
    assert re.search(r"[\d.]+MB? */ *9[\d.]+M", shown), shown
    assert listed(tmp_path)[EMBEDDER][1:] == ["Hugging Face", "fast, exact (embed)"]
    assert run_tidemill("rm", EMBEDDER, env=empty_stores(tmp_path)).returncode == 0
    assert listed(tmp_path) == {}
