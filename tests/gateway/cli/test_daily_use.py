"""A server that starts with no model, and the commands that work with it."""

import re
import subprocess

import ollama
import pytest

from tests.support.hub import files_in, stand_in_hub
from tests.support.server import ASK, CHAT, TIDEMILL, Server, environment_with, wait_until
from tests.support.stores import empty_stores
from tests.support.terminal import Terminal

MODEL = "weir/chatty"
SYSTEM = "You keep the mill."
PRIMED = [{"role": "system", "content": SYSTEM}, *ASK]


@pytest.fixture(scope="module")
def machine(tmp_path_factory, tiny_chat):
    """The environment of a user whose hub has one model."""
    with stand_in_hub() as hub:
        hub.repositories[MODEL] = files_in(tiny_chat)
        hub.repositories["weir/broken"] = {"m-Q4_0.gguf": b"no model"}
        yield empty_stores(tmp_path_factory.mktemp("machine")) | hub.environment


@pytest.fixture(scope="module")
def tidemill(machine):
    def run(*arguments, status=0):
        done = subprocess.run(
            [TIDEMILL, *map(str, arguments)],
            env=environment_with(machine),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="module")
def served(machine, tidemill, tmp_path_factory):
    """It has pulled the model, and offers the alias `miller` too."""
    with (
        Server("--allow-pull", "--kv-cache-memory", "16MiB", "-c", 512, env=machine) as running,
        ollama.Client(running.url) as client,
    ):
        assert (running.client.models.list().data, client.list().models) == ([], [])
        assert running.refusal(CHAT, 404, messages=ASK)["code"] == "model_not_found"
        running.pulled = list(client.pull(f"hf.co/{MODEL}", stream=True))
        assert [model.model for model in client.list().models] == [MODEL]
        modelfile = tmp_path_factory.mktemp("alias") / "Modelfile"
        modelfile.write_text(f"FROM {MODEL}\nSYSTEM {SYSTEM}\nPARAMETER seed 4\n")
        tidemill("create", "miller", "-f", modelfile)
        wait_until(lambda: running.status("/v1/models/miller") == 200)
        running.ollama = client
        yield running


def unload_all(served):
    for model in served.ollama.ps().models:
        served.ollama.generate(model.model, keep_alive=0)
    wait_until(lambda: served.metric("tidemill_model_memory_bytes") == 0)


def test_a_pull_tells_its_progress(served):
    *progress, last = served.pulled
    assert last.status == "success"
    assert 0 < progress[-1].completed == progress[-1].total


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("weir/absent", "the hub did not supply it"),
        ("weir/broken", "cannot be served"),
        ("/etc", "does not exist"),
        ("weir/../../etc", "does not exist"),
    ],
)
def test_a_pull_that_fails_says_why(served, name, cause):
    with pytest.raises(ollama.ResponseError, match=cause):
        served.ollama.pull(name)
    with pytest.raises(ollama.ResponseError, match=cause):
        list(served.ollama.pull(name, stream=True))


def test_show_loads_nothing(served):
    unload_all(served)
    shown = served.post("/api/show", model="Miller:latest")
    assert (shown["system"], shown["parameters"].split()) == (SYSTEM, ["seed", "4"])
    assert shown["capabilities"] == ["completion", "tools"]
    assert served.ollama.ps().models == []


def test_an_alias_shares_its_models_weights_and_nothing_is_counted_twice(served):
    def reply(model, **fields):
        return served.post(CHAT, model=model, max_tokens=10, ignore_eos=True, **fields)["choices"]

    def generated():
        return served.metric("vllm:generation_tokens_total")

    unload_all(served)
    before = generated()
    expected = reply(MODEL, messages=PRIMED, seed=4)
    memory = served.metric("tidemill_model_memory_bytes")
    assert reply("miller", messages=ASK) == expected
    assert served.metric("tidemill_model_memory_bytes") == memory
    served.ollama.generate(MODEL, keep_alive=0)
    wait_until(lambda: len(served.ollama.ps().models) == 1)
    assert reply("miller", messages=ASK) == expected
    wait_until(lambda: generated() == before + 30)


@pytest.mark.slow
def test_run_ps_and_stop_find_the_server(served, tidemill):
    unload_all(served)
    said = tidemill("run", "miller", ASK[0]["content"], "--max-tokens", 5)
    assert re.search(rf"^miller .* CPU +512 +5 min from now +{served.url}$", tidemill("ps"), re.M)
    expected = served.post(CHAT, model="miller", messages=ASK, max_tokens=5)
    assert said.startswith(expected["choices"][0]["message"]["content"])
    tidemill("stop", "miller")
    wait_until(lambda: not served.ollama.ps().models)
    assert "no running server offers" in tidemill("stop", "other", status=1)


@pytest.mark.slow
def test_the_commands_of_a_chat(served, tidemill, machine):
    with Terminal("run", MODEL, env=machine) as terminal:
        lines = [
            '/set system """Be\rbrief."""',
            "/set parameter num_predict 3",
            '/set parameter stop "a b" c',
            "/set parameter top_k many",
            "/sett nothink",
            '"""/two\rlines"""',
            "/show parameters",
            "/save brief",
        ]
        for count, line in enumerate(lines, 1):
            terminal.prompted(count)
            terminal.type(line + "\r")
        text = terminal.prompted(len(lines) + 1)
    assert f"Using the server at {served.url}" in text
    assert "top_k must be a whole number" in text
    assert "/sett is not a command" in text
    assert re.search(r"\nnum_predict +3\n", text)
    modelfile = tidemill("show", "brief", "--modelfile")
    assert 'SYSTEM """Be\nbrief."""\nPARAMETER num_predict 3\n' in modelfile
    assert modelfile.startswith(f"FROM {MODEL}\n")
    assert 'PARAMETER stop "a b"\nPARAMETER stop "c"\n' in modelfile
    assert re.findall(r'MESSAGE user """(.*?)"""|MESSAGE user', modelfile, re.S) == ["/two\nlines"]
    tidemill("rm", "brief")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([MODEL], "with no model"), (["--trust-remote-code"], "would let clients run any code")],
)
def test_pulling_is_not_allowed_beside(tidemill, arguments, cause):
    assert cause in tidemill("serve", "--allow-pull", "--port", 0, *arguments, status=1)
