import pytest

from tests.support.models import QUICK, SMOL, random_ids
from tests.support.server import ASK, CHAT, STORY, TEXT
from tests.support.third_party import validate_openai


def streamed_text(chunks):
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


@pytest.mark.parametrize("question", ["What is the capital of Norway?", "Name three rivers."])
def test_greedy_chat_equals_transformers(server, smol_reference, smol_tokenizer, question):
    messages = [{"role": "user", "content": question}]
    inputs = smol_tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    length = inputs["input_ids"].shape[1]
    generated = smol_reference.generate(
        **inputs,
        max_new_tokens=40,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = generated.sequences[0, length:]
    # Within our rounding of a tie, either token would be right.
    for best, second in (logits[0].topk(2).values for logits in generated.logits):
        assert best - second > 0.01, "this question's answer has a tie"
    reply = server.client.chat.completions.create(
        model=SMOL, messages=messages, max_tokens=40, temperature=0
    )
    [choice] = reply.choices
    assert choice.message.content == smol_tokenizer.decode(expected, skip_special_tokens=True)
    assert choice.finish_reason == ("stop" if expected[-1] == 2 else "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, len(expected))


def test_a_stream_gives_the_same_choices_token_by_token(quick):
    request = {"model": QUICK, "messages": ASK, "max_completion_tokens": 8, "n": 3, "seed": 3}
    whole = quick.client.chat.completions.create(**request)
    *chunks, last = quick.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [c.finish_reason for c in own] == [None] * 8 + ["length"]
        assert own[0].delta.role == "assistant"
    assert not any(chunk.usage for chunk in chunks)
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 24
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens
    assert last.timings["tokens_per_second"] > 0
    assert whole.timings["first_token_seconds"] > whole.timings["queue_seconds"] >= 0


def test_prompts_may_be_text_or_ids_or_lists_of_them(server, smol_tokenizer):
    texts = [STORY, "One, two, three,"]
    alone = [server.complete(text)["text"] for text in texts]
    ids = smol_tokenizer(texts).input_ids
    assert server.complete(ids[0])["text"] == alone[0]
    for prompt in (texts, ids):
        reply = server.client.completions.create(model=SMOL, prompt=prompt, temperature=0, n=2)
        assert [choice.text for choice in reply.choices] == [alone[0]] * 2 + [alone[1]] * 2
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            sum(map(len, ids)),
            64,
        )


def test_a_stop_string_may_span_tokens(quick):
    whole = quick.complete(max_tokens=20)["text"]
    request = {"prompt": STORY, "max_tokens": 20, "temperature": 0, "stop": whole[17:30]}
    chunks = quick.stream(TEXT, **request)
    assert streamed_text(chunks) == quick.complete(**request)["text"] == whole[:17]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert quick.complete(**request, include_stop_str_in_output=True)["text"] == whole[:30]


def test_characters_are_never_split(server):
    request = {"prompt": "🦉" * 20, "max_tokens": 12, "temperature": 0}
    text = streamed_text(server.stream(TEXT, **request))
    assert text == server.complete(**request)["text"]
    assert "🦉" in text
    assert "\ufffd" not in text


def test_eos_ends_a_reply_unless_it_is_ignored(quick):
    request = {"messages": ASK, "logit_bias": {"2": 100}}
    assert quick.post(CHAT, **request)["usage"]["completion_tokens"] == 1
    reply = quick.post(CHAT, **request, ignore_eos=True, max_tokens=4)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        4,
        "length",
    )


def test_cached_tokens_follow_the_salt(quick):
    prompt = random_ids(70, seed=11)
    replies = [quick.post(TEXT, prompt=prompt, max_tokens=1, cache_salt=salt) for salt in "aab"]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 64, 0]


def test_null_is_absent_and_parts_are_text(quick):
    plain = quick.post(CHAT, messages=ASK, max_tokens=4, temperature=0)
    parts = [
        {"role": "user", "name": None, "content": [{"type": "text", "text": ASK[0]["content"]}]}
    ]
    nulls = dict.fromkeys(["model", "n", "stop", "stream", "tools", "logit_bias", "audio", "seed"])
    other = quick.post(CHAT, messages=parts, max_tokens=4.0, temperature=0, **nulls)
    assert other["choices"] == plain["choices"]


def test_an_unknown_field_is_logged_once_and_as_text(server):
    for _ in range(2):
        server.complete(max_tokens=1, **{"flavour\nERROR forged": "mint"})
    assert server.log.count("flavour\\nERROR forged") == 1


def test_replies_follow_openais_schemas(quick):
    chat = {"messages": ASK, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    validate_openai(quick.post(CHAT, **chat), "CreateChatCompletionResponse")
    for chunk in quick.stream(CHAT, **chat, stream_options={"include_usage": True}):
        validate_openai(chunk, "CreateChatCompletionStreamResponse")
    validate_openai(quick.post(TEXT, prompt=STORY, logprobs=2), "CreateCompletionResponse")
    for chunk in quick.stream(TEXT, prompt=STORY, max_tokens=3):
        # The schema has no null finish_reason, though OpenAI's own streams do.
        chunk["choices"][0]["finish_reason"] = chunk["choices"][0]["finish_reason"] or "stop"
        validate_openai(chunk, "CreateCompletionResponse")
    validate_openai(quick.http.get("/v1/models").json(), "ListModelsResponse")
    validate_openai(quick.http.get(f"/v1/models/{QUICK}").json(), "Model")
    for response in (quick.send(CHAT), quick.http.get("/nowhere"), quick.http.get(CHAT)):
        validate_openai(response.json(), "ErrorResponse")


def test_metrics_count_what_was_served(quick):
    quick.wait_until_idle()
    expected = {
        "vllm:prompt_tokens_total": 40,
        "vllm:generation_tokens_total": 7,
        "vllm:prefix_cache_queries_total": 40,
        "vllm:prefix_cache_hits_total": 0,
        "vllm:num_preemptions_total": 0,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 6,
        "vllm:e2e_request_latency_seconds_count": 1,
    }
    before = {name: quick.metric(name) for name in expected}
    quick.complete(random_ids(40, seed=12), max_tokens=7, ignore_eos=True)
    assert {name: quick.metric(name) - before[name] for name in expected} == expected
    assert quick.metric("vllm:cache_config_info", block_size="16", model_name=QUICK) == 1


def test_no_label_or_log_line_holds_a_clients_text(server):
    server.send(CHAT, model="telltale", messages=ASK)
    server.http.get("/misspelt?telltale")
    server.http.get("/v1/models/telltale")
    server.complete("telltale", max_tokens=1)
    metrics = server.http.get("/metrics").text
    assert "telltale" not in metrics + server.log
    # The log has a path that matches no route, since that is how a wrong base URL is found.
    assert "misspelt" not in metrics
