import threading

import numpy as np
import psutil
import pytest

from tests.support.models import random_ids, reference_logprobs
from tests.support.server import CHAT, STORY, TEXT, Server


def test_echo_scores_the_prompt_as_transformers_does(server, smol_reference, smol_tokenizer):
    ids = smol_tokenizer(STORY * 3).input_ids
    choice = server.complete(STORY * 3, echo=True, logprobs=3, max_tokens=0)
    scores = choice["logprobs"]
    expected = reference_logprobs(smol_reference, ids)[np.arange(len(ids) - 1), ids[1:]]
    assert (choice["text"], choice["finish_reason"]) == (STORY * 3, "length")
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    np.testing.assert_allclose(scores["token_logprobs"][1:], expected, atol=0.01)


def test_offsets_point_into_the_text_streamed_or_not(quick):
    request = {"prompt": STORY, "echo": True, "logprobs": 1, "max_tokens": 6, "temperature": 0}
    choice = quick.complete(**request)
    scores = choice["logprobs"]
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)
    pieces = [chunk["choices"][0]["logprobs"] for chunk in quick.stream(TEXT, **request)]
    assert {key: [x for piece in pieces for x in piece[key]] for key in scores} == scores


def test_an_eos_after_an_echo_still_has_its_entry(server):
    options = {"logit_bias": {"2": 100}, "return_tokens_as_token_ids": True}
    choice = server.complete([7, 800, 9], echo=True, logprobs=0, max_tokens=1, **options)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in (7, 800, 9, 2)]
    assert choice["finish_reason"] == "stop"


def test_logprobs_are_raw_whatever_the_sampling(server):
    plain, truncated = (
        server.complete(max_tokens=1, logprobs=20, **settings)["logprobs"]["top_logprobs"]
        for settings in ({}, {"temperature": 0.1, "top_k": 2})
    )
    assert plain == truncated
    assert len(plain[0]) == 20


def test_chat_bytes_spell_the_reply(server):
    messages = [{"role": "user", "content": "Repeat this: " + "🦉" * 12}]
    reply = server.client.chat.completions.create(
        model=None, messages=messages, logprobs=True, top_logprobs=2, max_tokens=20, temperature=0
    )
    [choice] = reply.choices
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert "🦉" in choice.message.content
    assert spelled.removesuffix(b"<|im_end|>").decode(errors="replace") == choice.message.content
    assert all(entry.top_logprobs[0].token == entry.token for entry in choice.logprobs.content)


def test_prompt_logprobs_have_vllms_shape(server):
    first, second = server.complete([7, 800], prompt_logprobs=2, max_tokens=1)["prompt_logprobs"]
    assert first is None
    assert [entry["rank"] for entry in second.values()][1:] == [1, 2]
    assert second["800"]["rank"] > 2
    reply = server.post(
        CHAT, messages=[{"role": "user", "content": "a"}], prompt_logprobs=0, max_tokens=1
    )
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_generate_scores_from_an_offset_and_reuses_the_cache(quick):
    ids = random_ids(100, seed=21)
    request = {"input_ids": ids, "return_logprob": True, "sampling_params": {"max_new_tokens": 0}}
    whole, tail = (
        quick.post("/generate", **request, logprob_start_len=at)["meta_info"] for at in (0, 70)
    )
    assert tail["input_token_logprobs"][1:] == whole["input_token_logprobs"][71:]
    assert (whole["cached_tokens"], tail["cached_tokens"]) == (0, 64)


def test_generate_takes_batches_and_streams(quick):
    settings = [{"max_new_tokens": count, "temperature": 0} for count in (2, 5)]
    results = quick.post("/generate", text=[STORY, STORY], sampling_params=settings)
    assert [len(each["output_ids"]) for each in results] == [2, 5]
    events = quick.stream("/generate", text=STORY, sampling_params=settings[1])
    assert events[-1]["text"] == results[1]["text"] == quick.complete(max_tokens=5)["text"]


def test_tokenizer_routes(server, smol_tokenizer):
    ids = server.post("/tokenize", prompt="héllo 🦉", add_special_tokens=False)["tokens"]
    assert ids == smol_tokenizer("héllo 🦉").input_ids
    assert server.post("/detokenize", tokens=ids) == {"prompt": "héllo 🦉", "content": "héllo 🦉"}
    assert server.refusal("/detokenize", tokens=[-1])["param"] == "tokens"
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


@pytest.mark.slow
def test_scoring_8000_tokens_adds_little_memory(smol):
    with Server(smol) as server:
        process, done = psutil.Process(server.process.pid), threading.Event()
        sizes = [process.memory_info().rss]

        def watch():
            while not done.wait(0.005):
                sizes.append(process.memory_info().rss)

        (watcher := threading.Thread(target=watch)).start()
        try:
            choice = server.complete(random_ids(8000), echo=True, logprobs=20, max_tokens=1)
        finally:
            done.set()
            watcher.join()
        [state] = server.http.get("/v1/runtime").json()["backends"]
    assert len(choice["logprobs"]["tokens"]) == 8001
    assert max(sizes) - sizes[0] - state["kv_cache_bytes"] * 8000 / state["kv_tokens"] < 200e6
