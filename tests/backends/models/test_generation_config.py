"""Each key that changes an answer is honoured, or refuses the start."""

import json
import shutil

import pytest

from backends.contract.errors import StartupError
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from tests.support.local import generate, load

PROMPT = [5, 6, 7]


@pytest.fixture
def having(tiny, tmp_path):
    def write(name="generation_config.json", **keys):
        folder = shutil.copytree(tiny, tmp_path / "model")
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | keys))
        return folder

    return write


@pytest.mark.parametrize("kind", ["cpu", "transformers"])
def test_suppressed_tokens_are_never_written(having, kind):
    allowed = {7, 8}
    others = [token for token in range(400) if token not in allowed]
    folder = having(suppress_tokens=others[1:], bad_words_ids=[others[:1]])
    with load(folder, kind) as model:
        [tokens] = generate(model, PROMPT, max_tokens=40, seed=1, logit_bias={0: 100, 9: 100})
    assert set(tokens) == allowed


def test_max_new_tokens_is_the_default_ceiling(having):
    with load(having(max_new_tokens=3)) as model:
        assert len(generate(model, PROMPT, ignore_eos=True)[0]) == 3
        assert len(generate(model, PROMPT, ignore_eos=True, max_tokens=5)[0]) == 5


@pytest.mark.parametrize(
    "given",
    [
        {"num_beams": 4},
        {"typical_p": 0.5},
        {"no_repeat_ngram_size": 3},
        {"forced_bos_token_id": 0},
        {"begin_suppress_tokens": [2]},
        {"bad_words_ids": [[1, 2]]},
        {"suppress_tokens": "2"},
    ],
    ids=str,
)
def test_what_we_cannot_do_is_refused_by_name(having, given):
    with pytest.raises(StartupError, match=f"sets {next(iter(given))} to"):
        open_source(LocalOptions(str(having(**given)), skip_tokenizer_init=True))


def test_values_that_change_nothing_pass(having):
    folder = having(num_beams=1, typical_p=1.0, length_penalty=2, use_cache=False, min_length=0)
    source = open_source(LocalOptions(str(folder), skip_tokenizer_init=True))
    assert source.generation_config["length_penalty"] == 2


def test_an_end_token_beside_a_text_config_counts(tmp_path):
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert open_source(LocalOptions(str(tmp_path), skip_tokenizer_init=True)).eos_ids == {1, 106}
