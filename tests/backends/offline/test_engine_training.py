"""New weights and adapters for an `Engine` that is running."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from backends.runtime.ledger import LEDGER
from tests.support.adapters import write_adapter
from tests.support.models import random_ids, rewrite, write_random_model
from tidemill import Engine, RequestError, StartupError, UnavailableError

IDS = random_ids(40)
SAMPLING = {"max_new_tokens": 8, "seed": 1, "ignore_eos": True}


def scores(engine, **more):
    result = engine.generate(input_ids=IDS, sampling_params=SAMPLING, return_logprob=True, **more)
    return result["meta_info"]["output_token_logprobs"]


def start(folder, **options):
    return Engine(folder, skip_tokenizer_init=True, **options)


def fresh_scores(folder, **options):
    with start(folder, **options) as engine:
        return scores(engine)


def train(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)


@pytest.fixture
def trained(tiny, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny)
    train(model)
    model.save_pretrained(tmp_path / "trained")
    return model, tmp_path / "trained"


def test_tensors_and_folders_give_the_bits_of_a_new_engine(tiny, trained):
    model, folder = trained
    expected = fresh_scores(folder)
    with start(tiny) as engine:
        booked = LEDGER.booked
        old = scores(engine)
        assert engine.update_weights(model.named_parameters()) == "1"
        train(model)
        assert scores(engine) == expected != old
        assert engine.update_weights(tiny, weight_version="start") == "start"
        assert scores(engine) == old
        engine.update_weights(folder)
        assert scores(engine) == expected
        assert engine.generate(input_ids=IDS)["meta_info"]["weight_version"] == "3"
        assert LEDGER.booked == booked


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"quantization": "q8_0"}, {"dtype": "float32"}], ids=str)
def test_a_float32_state_dict_with_a_tied_head(tmp_path, options):
    sizes = {"hidden_size": 96, "intermediate_size": 96, "tie_word_embeddings": True}
    model = write_random_model(tmp_path / "base", "llama", **sizes)
    train(model)
    model.save_pretrained(tmp_path / "trained")
    with start(tmp_path / "base", **options) as engine:
        engine.update_weights(model.state_dict())
        assert scores(engine) == fresh_scores(tmp_path / "trained", **options)
        engine.update_weights({name: each.numpy() for name, each in model.state_dict().items()})
        assert scores(engine) == fresh_scores(tmp_path / "trained", **options)


@pytest.mark.slow
@pytest.mark.parametrize("stores_head", [True, False])
def test_a_tied_head_follows_the_embedding(tmp_path, stores_head):
    model = write_random_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    if stores_head:
        embedding = "model.embed_tokens.weight"
        rewrite(tmp_path / "base", lambda saved: {"lm_head.weight": saved[embedding].clone()})
    train(model)
    model.save_pretrained(tmp_path / "trained")
    expected = fresh_scores(tmp_path / "trained")
    with start(tmp_path / "base") as engine:
        for tensors in (model.named_parameters(), model.state_dict(), model.named_parameters()):
            engine.update_weights(tensors)
            assert scores(engine) == expected


@pytest.mark.slow
def test_a_head_of_its_own_stays_although_the_config_ties_it(tmp_path):
    write_random_model(tmp_path / "base", "llama", tie_word_embeddings=False)
    rewrite(tmp_path / "base", lambda saved: {}, tie_word_embeddings=True)
    trained = shutil.copytree(tmp_path / "base", tmp_path / "trained")
    name = "model.embed_tokens.weight"
    rewrite(trained, lambda saved: {name: saved[name].flip(0)})
    with start(tmp_path / "base") as engine:
        engine.update_weights({name: load_file(trained / "model.safetensors")[name]})
        assert scores(engine) == fresh_scores(trained)


@pytest.mark.slow
def test_a_wrapped_model_gives_its_parameters(tiny, trained):
    model, folder = trained
    with start(tiny) as engine:
        wrapped = torch.compile(torch.nn.DataParallel(model), backend="eager")
        engine.update_weights(wrapped.named_parameters())
        assert scores(engine) == fresh_scores(folder)


@pytest.mark.slow
def test_the_last_folder_is_needed_only_for_tensors_that_an_update_leaves_out(
    tiny, trained, tmp_path
):
    model, folder = trained
    adapter = write_adapter(tmp_path / "adapter", tiny, 0)
    (adapter / "generation_config.json").write_text('{"temperature": 0.5}')
    with start(tiny) as engine:
        engine.update_weights(folder)
        expected = scores(engine)
        engine.update_weights({"model.norm.weight": model.model.norm.weight})
        assert scores(engine) == expected
        shutil.rmtree(folder)
        engine.load_adapter("a", adapter)
        adapted = scores(engine, adapter="a")
        engine.update_weights(model.named_parameters())
        assert (scores(engine), scores(engine, adapter="a")) == (expected, adapted)


@pytest.mark.slow
def test_a_failed_update_changes_nothing(tiny, trained, tmp_path):
    model, folder = trained
    norm = "model.norm.weight"
    weights = dict(model.named_parameters())
    other = shutil.copytree(folder, tmp_path / "other")
    rewrite(other, lambda tensors: {}, rms_norm_eps=0.5)
    with start(tiny) as engine:
        engine.update_weights({norm: weights[norm]})
        before, booked = scores(engine), LEDGER.booked
        for bad, cause in [
            (weights | {norm: weights[norm][:5]}, r"norm.weight is \(5,\)"),
            (weights | {"model.extra.weight": weights[norm]}, "no tensor extra.weight"),
            (weights | {norm: weights[norm] * torch.nan}, "could not compute a token"),
            (weights | {norm: weights[norm].int()}, "int32"),
            ({"lm_head.weight": weights["lm_head.weight"]}, "earlier update gave norm.weight"),
            ({norm: weights[norm].to("meta")}, "holds no values"),
            ({norm: weights[norm][:0]}, "holds no values"),
            (weights | {"model.x.lora_A.default.weight": weights[norm]}, "to load_adapter"),
            (model, "tensors with their names"),
            ({}, "no tensors"),
            (other, "another rms_norm_eps"),
            (tmp_path / "missing", "no config.json"),
        ]:
            with pytest.raises(StartupError, match=cause):
                engine.update_weights(bad)
        assert (scores(engine), LEDGER.booked) == (before, booked)
        assert engine.generate(input_ids=IDS)["meta_info"]["weight_version"] == "1"
    with pytest.raises(UnavailableError):
        engine.update_weights(folder)


@pytest.mark.slow
def test_a_stream_ends_on_the_weights_that_it_began_with(tiny, trained):
    call = {"input_ids": IDS, "sampling_params": SAMPLING | {"max_new_tokens": 3000}}
    with start(tiny) as engine:
        booked = LEDGER.booked
        expected = engine.generate(**call)["output_ids"]
        stream = engine.generate(**call, stream=True)
        assert not next(stream)["meta_info"]["finish_reason"]
        engine.update_weights(trained[1])
        *_, last = stream
        assert (last["output_ids"], last["meta_info"]["weight_version"]) == (expected, "0")
        assert engine.generate(**call)["output_ids"] != expected
        assert LEDGER.booked == booked


@pytest.mark.slow
def test_an_adapter_from_tensors_is_the_one_from_its_folder(tiny, tmp_path):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config)
    model.save_pretrained(tmp_path)
    with start(tiny) as engine:
        version = engine.load_adapter("saved", tmp_path)
        assert engine.load_adapter("live", get_peft_model_state_dict(model), config) == version
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        assert engine.load_adapter("live", trained, config) == version
        train(model)
        assert scores(engine, adapter="live") == scores(engine, adapter="saved") != scores(engine)
        assert engine.load_adapter("live", get_peft_model_state_dict(model), config) != version
        assert scores(engine, adapter="live") != scores(engine, adapter="saved")
        result = engine.generate(input_ids=IDS, adapter="saved")
        assert result["meta_info"]["adapter_version"] == version
        with pytest.raises(StartupError, match="need a config"):
            engine.load_adapter("live", get_peft_model_state_dict(model))
        engine.unload_adapter("live")
        with pytest.raises(RequestError, match="no adapter named 'live'"):
            scores(engine, adapter="live")
        with pytest.raises(RequestError, match=r"no adapter named \['saved'\]"):
            scores(engine, adapter=["saved"])


@pytest.mark.slow
def test_adapters_stay_through_an_update(tiny, trained, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny, 0)
    with start(trained[1]) as fresh, start(tiny) as engine:
        fresh.load_adapter("a", adapter)
        engine.load_adapter("a", adapter)
        shutil.rmtree(adapter)
        engine.update_weights(trained[1])
        assert scores(engine, adapter="a") == scores(fresh, adapter="a")


@pytest.mark.slow
def test_a_grammar_works_before_and_after_an_update(tiny_chat):
    model = AutoModelForCausalLM.from_pretrained(tiny_chat)
    with Engine(tiny_chat) as engine:
        for _ in range(2):
            assert engine.generate("Hi", {"regex": "ebb|flood"})["text"] in ("ebb", "flood")
            engine.update_weights(model.named_parameters())
