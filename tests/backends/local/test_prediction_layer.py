"""Qwen3.5's prediction layer drafts what ik_llama.cpp and a model in torch would."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from scheduler import speculation
from scheduler.draft_plan import DraftPlan
from tests.support import architectures
from tests.support.families import FAMILIES
from tests.support.local import generate, load
from tests.support.marks import slow
from tests.support.models import perturb, random_ids, write_random_model

PROMPT = random_ids(40, below=256)
# Each step's token and its draft, from ik_llama.cpp 8337e4cd3 with `--spec-type mtp:n_max=3`.
IK_DRAFTS = {
    "qwen35": "115 25 160 211, 228 226 249 33, 178 146 16 101, 178 146 16 128, 77 94 3 204, "
    "151 2 189 20, 151 111 54 211, 154 90 35 153, 106 195 258 47, 253 71 212 235",
    "qwen35moe": "259 80 110 95, 102 68 199 132, 99 164 89 81, 96 79 74 207, 238 59 112 207, "
    "216 122 129 106, 243 21 65 48, 115 207 42 219, 195 144 167 175, 225 48 151 230",
}


@pytest.fixture
def drafts(monkeypatch):
    """Has each step draft three tokens. Collects the tokens so far, with each draft."""
    found = []
    run_passes = speculation.run_passes

    def three_each(offers, decodes, costs):
        lengths = {sequence: 3 for sequence, offer in offers.items() if len(offer.by_drafter) >= 3}
        return DraftPlan(1, by_lookup={}, by_drafter=lengths)

    def recording(*arguments):
        results = run_passes(*arguments)
        found.extend((list(sequence.tokens), list(draft)) for sequence, draft in results.items())
        return results

    monkeypatch.setattr(speculation, "plan_drafts", three_each)
    monkeypatch.setattr(speculation, "run_passes", recording)
    return found


def write_gguf(path, architecture="qwen35", without=None):
    file = architectures.qwen35(architecture, value_heads=2, drafting=1, size=128)
    file.tensors.pop(without, None)
    return file.write(path / "model.gguf")


@pytest.mark.parametrize("architecture", ["qwen35", *slow("qwen35moe")])
def test_a_gguf_file_drafts_as_ik_llama_cpp_does(tmp_path, architecture, drafts):
    with load(write_gguf(tmp_path, architecture), max_num_batched_tokens=16) as model:
        generate(model, PROMPT, temperature=0, max_tokens=20)
    ours = (" ".join(map(str, [tokens[-1], *draft])) for tokens, draft in drafts[:10])
    assert ", ".join(ours) == IK_DRAFTS[architecture]


def test_a_layer_that_lacks_a_tensor_is_left_out(tmp_path, caplog):
    with load(write_gguf(tmp_path, without="blk.4.ffn_up.weight")) as model:
        assert model.info.details["drafter"] is None
    assert "prediction layer is not used: the weights lack" in caplog.text


class PredictionLayer(torch.nn.Module):
    def __init__(self, served):
        super().__init__()
        config = copy.deepcopy(served.config)
        config.num_hidden_layers = 1
        config.layer_types = ["full_attention"]
        self.body = type(served.model)(config)
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.pre_fc_norm_embedding = copy.deepcopy(self.body.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(self.body.norm)

    def stored(self):
        tensors = self.state_dict()
        del tensors["body.embed_tokens.weight"]
        return {"mtp." + name.removeprefix("body."): value for name, value in tensors.items()}

    @torch.inference_mode()
    def draft(self, served, tokens, bias):
        tokens = list(tokens)
        hidden = served.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        hidden = torch.cat([torch.zeros_like(hidden[:1]), hidden])
        for _ in range(3):
            embedded = self.pre_fc_norm_embedding(served.model.embed_tokens(torch.tensor(tokens)))
            rows = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], dim=1))
            last = self.body(inputs_embeds=rows[None], use_cache=False).last_hidden_state[0, -1:]
            tokens.append(int((served.lm_head(last) + bias).argmax()))
            hidden = torch.cat([hidden, last])
        return tokens[-3:]


@pytest.mark.parametrize("name", ["qwen3.5", *slow("qwen3.5 moe")])
def test_safetensors_draft_as_torch_does_after_hits_and_misses(tmp_path, name, drafts):
    family, settings = FAMILIES[name]
    served = write_random_model(tmp_path, family, dtype="float32", **settings)
    layer = perturb(PredictionLayer(served))
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | layer.stored(), weights)
    # With few likely tokens, some drafts are right.
    sampling = {"temperature": 0, "max_tokens": 30, "logit_bias": {5: 20, 6: 20}}
    bias = torch.zeros(served.config.vocab_size).index_fill(0, torch.tensor([5, 6]), 20)

    with load(tmp_path, speculation=False) as model:
        assert model.info.details["drafter"] is None
        expected = generate(model, PROMPT, **sampling)
    with load(tmp_path, max_num_batched_tokens=16) as model:
        assert generate(model, PROMPT, **sampling) == expected
        stats = model.engine.stats()
    assert 5 < stats.accepted_tokens < stats.draft_tokens - 5
    assert [draft for _, draft in drafts] == [layer.draft(served, t, bias) for t, _ in drafts]
