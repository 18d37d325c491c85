import collections

import numpy as np
import pytest
import torch

from tests.support.models import random_ids
from tidemill import Engine, RequestError, StartupError

SHORT = {"max_new_tokens": 3, "temperature": 0}
IDS = [random_ids(5, seed=seed) for seed in range(3)]


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(model=tiny, skip_tokenizer_init=True, random_seed=np.int64(1)) as loaded:
        yield loaded


def outputs(results):
    return [result["output_ids"] for result in results]


def test_token_ids_may_be_arrays_and_tensors(engine):
    wanted = outputs(engine.generate(input_ids=IDS, sampling_params=SHORT))
    for given in (
        np.array(IDS),
        torch.tensor(IDS),
        [np.array(ids, np.int32) for ids in IDS],
        [list(torch.tensor(ids)) for ids in IDS],
        collections.UserList(tuple(np.array(ids)) for ids in IDS),
    ):
        assert outputs(engine.generate(input_ids=given, sampling_params=SHORT)) == wanted
    alone = engine.generate(input_ids=torch.tensor(IDS[1]), sampling_params=SHORT)
    assert alone["output_ids"] == wanted[1]
    with pytest.raises(RequestError, match=r"token id 1\.5"):
        engine.generate(input_ids=np.array([1.5]))


def test_sampling_values_may_be_scalars_of_numpy(engine):
    def scores(params, **arguments):
        result = engine.generate(None, params, IDS[0], **arguments)
        return [value for key, value in result["meta_info"].items() if "logprobs" in key]

    wanted = scores(
        {"temperature": 0.5, "seed": 7, "max_new_tokens": 4, "logit_bias": {9: 2.0}},
        return_logprob=True,
        top_logprobs_num=2,
        token_ids_logprob=[4, 5],
    )
    params = {
        "temperature": np.float32(0.5),
        "seed": np.uint64(7),
        "max_new_tokens": torch.tensor(4),
        "logit_bias": {np.int64(9): np.float16(2)},
    }
    arguments = {"top_logprobs_num": np.int8(2), "token_ids_logprob": np.array([4, 5])}
    assert scores(params, return_logprob=np.True_, **arguments) == wanted


def test_no_prompts_give_no_results(engine):
    assert engine.generate([]) == []
    assert engine.generate(input_ids=np.empty((0, 4), int)) == []
    assert engine.chat([]) == []
    assert list(engine.generate([], stream=True)) == []


def test_the_model_is_named_once(tiny):
    for arguments in ({}, {"model": tiny, "model_path": tiny}):
        with pytest.raises(StartupError, match="either model_path or model"):
            Engine(**arguments)


@pytest.mark.slow
def test_columns_are_read_by_position(tiny_chat):
    import pandas as pd

    texts = ["High tide", "Low tide", "Neap"]
    chats = [[{"role": "user", "content": text}] for text in texts]
    # Parquet gives each conversation as an array.
    frame = pd.DataFrame({"text": texts, "chat": list(map(np.array, chats))}, index=[7, 0, 7])
    with Engine(tiny_chat, kv_cache_memory="16MiB", max_model_len=512) as engine:
        wanted = outputs(engine.generate(texts, SHORT))
        for given in (frame["text"], frame["text"].array, np.array(texts)):
            assert outputs(engine.generate(given, SHORT)) == wanted
        assert outputs(engine.chat(frame["chat"], SHORT)) == outputs(engine.chat(chats, SHORT))
        assert engine.generate(frame["text"][:0]) == []
        with pytest.raises(RequestError, match="index 1 of 2"):
            engine.generate(pd.Series(["High tide", None]))
        with pytest.raises(RequestError, match="one prompt or a list"):
            engine.generate(frame)
