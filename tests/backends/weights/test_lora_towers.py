"""Adapters that change a vision tower too, against peft's own results."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from tests.backends.vision.test_towers import prepared, serve
from tests.backends.weights.test_lora import IDS
from tests.backends.weights.test_lora_tokens import assert_gives
from tests.support.local import run
from tests.support.pictures import image_part, user
from tests.support.seeing import PROBED, ask, noise, prompt_ids, scores, write_seeing_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


def as_transformers_4_saved(path):
    older = {
        name.replace("vision_tower", "vision_tower.vision_model"): tensor
        for name, tensor in load_file(path).items()
    }
    save_file(older, path, {"format": "pt"})


@pytest.mark.parametrize("older", ["base/model", "adapter/adapter_model"])
def test_gemma_3_sees_as_with_peft(tmp_path, smol_tokenizer, older):
    folder = write_seeing_model(tmp_path / "base", smol_tokenizer, "gemma3")
    base = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(base, config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "adapter")
    as_transformers_4_saved(tmp_path / f"{older}.safetensors")

    picture = noise(0)
    with serve(tmp_path / "adapter") as served:
        [choice] = run(served, ask(user(image_part(picture), "What is this?"), max_tokens=1))
    inputs, _ = prepared(folder, "gemma3", [picture])
    ids = torch.tensor([prompt_ids(choice)])
    inputs["token_type_ids"] = (ids == base.config.image_token_id).long()

    def about_the_picture():
        return model(ids, **inputs).logits[0, -1].log_softmax(-1)[list(PROBED)].numpy()

    expected = about_the_picture()
    np.testing.assert_allclose(scores(choice)[0], expected, atol=0.02)
    for name, factor in model.named_parameters():
        if "vision_tower" in name and "lora_B" in name:
            factor.zero_()
    assert np.abs(about_the_picture() - expected).max() > 0.1

    text = IDS[:6]
    expected = model(torch.tensor([text])).logits[0].log_softmax(-1).numpy()
    assert_gives(expected, tmp_path / "adapter", text, atol=0.02)
