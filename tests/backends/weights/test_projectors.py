"""A GGUF pair sees as the safetensors that it was made of, here and in llama.cpp."""

import base64
import re

import numpy as np
import pytest

from tests.backends.weights.test_llama_cpp import llama_server
from tests.support.marks import sweep
from tests.support.pictures import file_of, user, video_of, video_part
from tests.support.projectors import (
    CASES,
    answer,
    blotches,
    in_floats,
    load_seeing,
    pair_of,
    question,
    write_file,
    write_pair,
    write_safetensors,
)

# What llama.cpp writes for a picture by itself, as a pattern of our prompt's text.
PICTURE = re.compile(
    r"<\|vision_start\|>.*<\|vision_end\|>|<fake_token_around_image>.*<fake_token_around_image>"
    r"|<start_of_image>.*<end_of_image>|<\|image>.*<image\|>|\[IMG\].*\[IMG_END\]",
    re.DOTALL,
)

# b9222 lacks the first, and lets the tokens of a picture see each other in the second.
BEYOND_LLAMA_CPP = ("gemma4_unified", "gemma4 with an embedding for each layer")


@pytest.mark.parametrize("name", sweep(list(CASES), quick=["idefics3"]))
def test_a_pair_sees_as_its_safetensors(tmp_path, name):
    folder = write_safetensors(tmp_path / "model", name)
    path, _ = write_pair(folder, tmp_path / "model.gguf")
    video = user(video_part(video_of([blotches((64, 48), seed) for seed in range(3)])), "What?")
    with load_seeing(path) as pair, load_seeing(folder, quantization="q8_0") as original:
        for message in (video, question(name)):
            ids, logprobs = answer(pair, message)
            expected_ids, expected = answer(original, message)
            assert ids == expected_ids
            assert np.abs(logprobs - expected).max() < 0.01
        assert np.abs(answer(pair, question(name, seed=1))[1] - expected).max() > 0.2


@pytest.mark.slow
def test_a_quantised_projector_sees_alike_beside_two_ranks(tmp_path):
    pair = pair_of(write_safetensors(tmp_path / "model", "qwen3_vl"), tmp_path / "model.gguf")
    path = in_floats(pair.model)
    tensors = {
        name: tensor.convert("Q8_0") if tensor.format == "F16" else tensor
        for name, tensor in pair.projector.tensors.items()
    }
    quantised = write_file(tmp_path / "tower", pair.projector.metadata, tensors)
    in_floats(pair.projector)
    with load_seeing(path) as model:
        _, expected = answer(model, question("qwen3_vl"))
    with load_seeing(path, mmproj=str(quantised), tensor_parallel_size=2) as model:
        assert np.abs(answer(model, question("qwen3_vl"))[1] - expected).max() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in BEYOND_LLAMA_CPP])
def test_llama_cpp_sees_alike_with_a_pair(tmp_path, name):
    pair = pair_of(write_safetensors(tmp_path / "model", name), tmp_path / "model.gguf")
    path = in_floats(pair.model)
    projector = write_file(pair.projector.path, pair.projector.metadata, pair.projector.tensors)
    with load_seeing(path) as model:
        ids, ours = answer(model, question(name))
        text = model.tokenizer.fast.decode(ids, skip_special_tokens=False)
    with llama_server(path, "--mmproj", projector, "--flash-attn", "off") as client:
        marker = client.get("/props").json()["media_marker"]
        prompt = {
            "prompt_string": PICTURE.sub(marker, text),
            "multimodal_data": [base64.b64encode(file_of(blotches(CASES[name].size))).decode()],
        }
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "grammar": 'root ::= "a"'}
        reply = client.post("/completion", json=body).json()
    top = reply["completion_probabilities"][0]["top_logprobs"]
    assert (reply["tokens_evaluated"], len(top)) == (len(ids), 20)
    assert max(abs(ours[each["id"]] - each["logprob"]) for each in top) < 0.03
