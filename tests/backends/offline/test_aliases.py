"""Modelfiles, and the aliases that are made of them."""

import json
import shutil

import pytest

from backends.contract.errors import StartupError
from backends.local.description import describe_files
from backends.offline.creating import create_alias, read_modelfile
from backends.runtime.files import find_files
from backends.runtime.options import LocalOptions
from backends.weights.aliases import alias_files, find_alias, remove_alias
from backends.weights.modelfile import modelfile_text
from gateway.dialects.ollama.showing import shown
from tests.support.models import write_random_model
from tests.support.stand_in import CHATML, write_small_tokenizer
from tests.support.stores import use_empty_stores

PIRATE = '''\
# A comment
FROM ./base

system """You are a "pirate".
Say so."""
PARAMETER temperature 0.5
Parameter stop "Arr "
PARAMETER stop <|im_start|>
PARAMETER seed 7
PARAMETER num_predict 9
PARAMETER num_ctx 4096
PARAMETER mirostat 0
MESSAGE user Who are you?
MESSAGE assistant A pirate.
LICENSE "MIT"
'''
# As the first release with aliases wrote it.
VERSION_1 = {
    "version": 1,
    "model": "base",
    "modelfile": {
        "parameters": {"top_k": 3},
        "system_prompt": "Ahoy.",
        "messages": [],
        "template": None,
        "may_be_a_translation": False,
        "renderer": None,
    },
    "adapter": None,
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    write_random_model(folder, "llama", vocab_size=write_small_tokenizer(folder))
    return folder


@pytest.fixture
def create(base, tmp_path, monkeypatch):
    use_empty_stores(tmp_path, monkeypatch)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(base, tmp_path / "base")

    def create_from(name, text, encoding="utf-8"):
        (tmp_path / "Modelfile").write_bytes(text.encode(encoding))
        create_alias(name, read_modelfile(tmp_path / "Modelfile"))
        options = LocalOptions(name)
        return describe_files(options, find_files(options))

    return create_from


@pytest.mark.parametrize(
    ("line_end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_an_alias_has_the_settings_of_its_modelfile(create, caplog, line_end, encoding):
    pirate = create("Pirate:latest", PIRATE.replace("\n", line_end), encoding)
    assert pirate.system_prompt == 'You are a "pirate".\nSay so.'
    assert pirate.parameters == {"temperature": 0.5, "seed": 7, "stop": ["Arr "], "num_predict": 9}
    assert [message["content"] for message in pirate.opening_messages] == [
        "Who are you?",
        "A pirate.",
    ]
    assert "num_ctx has no effect" in caplog.text
    assert list(alias_files()) == ["pirate"]


def test_an_alias_of_an_alias_outlives_it_and_its_modelfile_makes_it_again(create):
    create("pirate", PIRATE)
    calm = create("calm", "FROM pirate\nPARAMETER temperature 0")
    assert (calm.parameters["temperature"], calm.parameters["seed"]) == (0, 7)
    assert remove_alias("pirate")
    assert create("calm", shown("calm", calm)["modelfile"]) == calm


def test_an_alias_is_written_out_whole(create):
    pirate = create("pirate", PIRATE + 'TEMPLATE "Q: {{ .Prompt }}\nA:"')
    alias = find_alias("pirate")
    assert remove_alias("pirate")
    assert create("pirate", modelfile_text(alias.model, alias.modelfile)) == pirate
    assert pirate.template == "Q: {{ .Prompt }}\nA:"


def test_a_template_beside_a_renderer_is_not_used(create):
    exported = "FROM ./base\nTEMPLATE {{ .Prompt }}\nRENDERER qwen3.5\nPARSER qwen3.5"
    assert create("exported", exported).template == CHATML
    assert create("own", "FROM exported\nTEMPLATE Q: {{ .Prompt }}").template == "Q: {{ .Prompt }}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("PARAMETER temperature hot", "line 2: temperature must be a number"),
        ("PARAMETER temperature 9", "line 2: temperature"),
        ("PARAMETER top_k 1.5", "line 2: top_k must be a whole number"),
        ("PARAMETER mirostat 2", "line 2: mirostat is not supported"),
        ("PARAMETER temperature", "line 2: expected a name and its value"),
        ('SYSTEM """Never closed', "line 2: expected a value, with any quotes closed"),
        ("SYSTME Ahoy", "line 2: SYSTME is not an instruction"),
        ("MESSAGE parrot Hello", "line 2: a message's role"),
        ('SYSTEM "Yo" you say\nPARAMETER stop "END"', "line 2: expected a value, with any quotes"),
        ("PARAMETER dry_base 0.5\nPARAMETER dry_multiplier 1", "line 3: dry_base must be at least"),
        ("TEMPLATE {{ message.content }}", "write .Prompt or .Messages"),
        ("TEMPLATE {{ if .Prompt }}", "cannot be read as Go's"),
        ("ADAPTER ./nowhere", "does not exist"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_stored(create, line, cause):
    with pytest.raises(StartupError, match=cause):
        create("pirate", f"FROM ./base\n{line}\n")
    assert not alias_files()


@pytest.mark.parametrize("name", ["../up", "a b", "", "x" * 200])
def test_a_name_must_be_plain(create, name):
    with pytest.raises(StartupError, match="cannot name an alias"):
        create(name, PIRATE)


def test_version_1_opens_and_a_later_one_is_refused(create):
    create("pirate", PIRATE)
    path = alias_files()["pirate"]
    path.write_text(json.dumps(VERSION_1))
    assert find_alias("pirate").modelfile.parameters == {"top_k": 3}
    path.write_text(json.dumps(VERSION_1 | {"version": 2}))
    with pytest.raises(StartupError, match="is tidemill too old"):
        find_alias("pirate")
