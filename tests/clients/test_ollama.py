"""The real `ollama` program: as our client, and as the maker of the files and prompts we read."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from backends.chat.templates.go.template import GoTemplate
from backends.contract.request import Chat, Tools
from tests.support.families import FAMILIES
from tests.support.go_templates import WITH_A_PROMPT, WITH_MESSAGES
from tests.support.hub import stand_in_hub
from tests.support.local import all_logprobs, load
from tests.support.models import random_ids, write_random_model
from tests.support.namespace import loopback_only
from tests.support.server import CHAT, Server, run_tidemill, wait_until
from tests.support.stand_in import write_small_tokenizer
from tests.support.stores import empty_stores
from tests.support.templates import Model, call, closed, says, tool

# The cases whose families its converter knows.
CONVERTED = ("qwen3.5", "gemma3", "gemma4", "ministral3")
pytestmark = pytest.mark.clients

OLLAMA = Path(__file__).parents[2] / ".venv/ollama/bin/ollama"
_POST = (
    "import sys, urllib.request as r; "
    "print(r.urlopen('http://127.0.0.1:11434/api/chat', sys.stdin.buffer.read()).read().decode())"
)


def command_line(home, launcher=(), **variables):
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}

    def ollama(*arguments, check=True):
        done = subprocess.run(
            [*launcher, OLLAMA, *map(str, arguments)],
            env=ollama.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done

    ollama.environment = environment | variables
    return ollama


def test_the_ollama_command_works_against_us(tmp_path, smol):
    weights = tmp_path / "smol-Q8_0.gguf"
    assert run_tidemill("quantize", smol, "--type", "q8_0", "--out", weights).returncode == 0
    name = "qwen3.5:0.8b"
    question = "What is the capital of France?"
    with stand_in_hub() as hub:
        hub.repositories["ggml-org/Qwen3.5-0.8B-GGUF"] = {weights.name: weights.read_bytes()}
        machine = empty_stores(tmp_path) | hub.environment
        with Server("--allow-pull", "--system-prompt", "Be brief.", env=machine) as server:
            ollama = command_line(tmp_path, OLLAMA_HOST=server.url)
            assert len(ollama("list").stdout.splitlines()) == 1
            assert re.search(r"pulling \w{12}: 100%.*success", ollama("pull", name).stderr, re.S)
            ollama("pull", name)
            assert hub.downloads == [weights.name]
            assert re.search(rf"^{name} +\w{{12}} +14\d MB", ollama("list").stdout, re.M)
            shown = ollama("show", name).stdout
            assert re.search(r"llama.*134\.5M.*8192.*Q8_0.*completion.*Be brief\.", shown, re.S)
            assert name not in ollama("ps").stdout

            (tmp_path / "Modelfile").write_text(f"FROM {name}\nPARAMETER temperature 0")
            run_tidemill("create", "exact", "-f", tmp_path / "Modelfile", env=machine)
            wait_until(lambda: "exact" in ollama("list").stdout)
            assert re.search(r"temperature +0", ollama("show", "exact").stdout)
            answer = server.post(CHAT, model="exact", messages=[says("user", question)])
            said = ollama("run", "exact", question).stdout.strip()
            assert said == answer["choices"][0]["message"]["content"]
            assert "Paris" in said
            assert re.search(r"^exact .* 100% CPU +8192", ollama("ps").stdout, re.M)
            ollama("stop", "exact")
            wait_until(lambda: "exact" not in ollama("ps").stdout)
            assert "did not supply" in ollama("run", "no/such", "Hello", check=False).stderr


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Ollama's own server, which can reach nothing. `create` puts a Modelfile into its store."""
    home = tmp_path_factory.mktemp("ollama")
    with loopback_only() as launcher, contextlib.ExitStack() as resources:
        ollama = command_line(home, launcher, OLLAMA_MODELS=str(home / "models"))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = subprocess.Popen([*launcher, OLLAMA, "serve"], env=ollama.environment, **quiet)
        resources.enter_context(server)
        resources.callback(server.terminate)
        wait_until(lambda: ollama("list", check=False).returncode == 0)

        def create(name, modelfile):
            (home / "Modelfile").write_text(modelfile)
            ollama("create", name, "-f", home / "Modelfile")

        def chat(**body):
            command = [*launcher, sys.executable, "-c", _POST]
            return json.loads(subprocess.check_output(command, input=json.dumps(body).encode()))

        ollama.create, ollama.chat, ollama.store = create, chat, home / "models"
        yield ollama


@pytest.mark.parametrize("template", [WITH_MESSAGES, WITH_A_PROMPT])
def test_a_go_template_writes_ollamas_prompts(real, smol, tmp_path, template):
    folder = shutil.copytree(smol, tmp_path / "smol")
    real.create("templated", f'FROM {folder}\nTEMPLATE """{template}"""')
    talk = [says("user", "Tide?"), says("assistant", "High."), says("user", "When?")]
    chats = [Chat(talk[:1]), Chat([says("system", "Be brief."), *talk, talk[0]])]
    chats.append(Chat(talk[:2], add_generation_prompt=False, continue_final_message=True))
    if template == WITH_MESSAGES:
        tide = tool("tide", closed(days={"type": "integer"}, city={"type": "string"}))
        called = says("assistant", "", tool_calls=[call("tide", {"city": "Brest", "days": 2})])
        chats.append(Chat([talk[0], called, says("tool", "16:20")], tools=Tools([tide])))
    ours = Model(GoTemplate(template))
    for chat in chats:
        tools = chat.tools and chat.tools.definitions
        body = {"messages": chat.messages, "tools": tools, "stream": False}
        reply = real.chat(model="templated", _debug_render_only=True, **body)
        assert ours.prompt(chat) == reply["_debug_info"]["rendered_template"]


def rewrite_as_published(folder, family, settings):
    """Ollama's converter knows these families only with the names that their publishers use."""
    from safetensors.torch import load_file, save_file

    config = json.loads((folder / "config.json").read_text()) | settings
    config["architectures"] = [
        re.sub(r"^(Qwen3_5\w*For)CausalLM", r"\1ConditionalGeneration", config["architectures"][0])
    ]
    if family == "gemma4_text":
        config = {"architectures": ["Gemma4ForConditionalGeneration"], "text_config": config}
        tensors = load_file(folder / "model.safetensors").items()
        renamed = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors}
        (folder / "model.safetensors").unlink()
        save_file(renamed, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


# Of gpt-oss it takes only MXFP4 weights and the real vocabulary.
@pytest.mark.parametrize(
    "name", ["lfm2", *(name for name in FAMILIES if name.startswith(CONVERTED))]
)
def test_what_ollama_converts_is_the_same_model(real, tmp_path, monkeypatch, name):
    family, settings = FAMILIES[name]
    vocabulary = write_small_tokenizer(tmp_path)
    settings = settings | {"vocab_size": vocabulary}
    if family == "gemma4_text":
        settings["vocab_size_per_layer_input"] = vocabulary
        # Its router is stored in float32, which tips a near tie. So all experts take part.
        settings["top_k_experts"] = settings.get("num_experts")
    if family == "lfm2":
        settings["conv_bias"] = False
    if family == "gemma3_text":
        # The file does not state the rope's factor, which the published models of this length have.
        settings["max_position_embeddings"] = 131072
    write_random_model(tmp_path, family, **settings)
    ids = random_ids(90)
    with load(tmp_path, max_model_len=128) as original:
        expected = all_logprobs(original, ids)
    rewrite_as_published(tmp_path, family, settings)
    real.create("converted", f"FROM {tmp_path}")
    monkeypatch.setenv("OLLAMA_MODELS", str(real.store))
    with load("converted", max_model_len=128) as converted:
        assert np.abs(all_logprobs(converted, ids) - expected).max() < 0.02
