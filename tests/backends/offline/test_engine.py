import threading

import psutil
import pytest

from tests.support.models import random_ids, write_random_model
from tidemill import Engine, RequestError, StartupError, UnavailableError

SHORT = {"max_new_tokens": 3, "temperature": 0}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny, skip_tokenizer_init=True, max_num_seqs=4, max_waiting=6) as loaded:
        yield loaded


def test_logprob_boundaries_are_sglangs(engine):
    ids = random_ids(10)
    whole, offset, default, silent = (
        result["meta_info"]
        for result in engine.generate(
            input_ids=[ids] * 4,
            sampling_params=SHORT,
            return_logprob=[True, True, True, False],
            logprob_start_len=[0, 6, -1, 0],
            top_logprobs_num=2,
            token_ids_logprob=[5, ids[7]],
        )
    )
    assert [token for _, token, _ in whole["input_token_logprobs"]] == ids
    assert offset["input_token_logprobs"] == [
        (None, ids[6], None),
        *whole["input_token_logprobs"][7:],
    ]
    assert offset["input_top_logprobs"] == [None, *whole["input_top_logprobs"][7:]]
    assert offset["input_token_ids_logprobs"][1][1] == whole["input_token_logprobs"][7]
    assert default["input_token_logprobs"] == [(None, ids[-1], None)]
    assert [top[0] for top in default["output_top_logprobs"]] == whole["output_token_logprobs"]
    assert not [key for key in silent if "logprob" in key]
    assert silent["finish_reason"] == {"type": "length", "length": 3}


def test_more_prompts_than_the_queue_holds_come_back_in_order(engine):
    prompts = [random_ids(1 + index % 9, seed=index) for index in range(100)]
    results = engine.generate(input_ids=prompts, sampling_params=SHORT)
    alone = [engine.generate(input_ids=each, sampling_params=SHORT) for each in prompts]
    assert [each["output_ids"] for each in results] == [each["output_ids"] for each in alone]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompt": "text"}, "must be token ids"),
        ({"input_ids": [[1]] * 50 + [[333]]}, "ids go from 0 to 332"),
        ({"input_ids": [[1], [2]], "return_logprob": [True]}, "1 values for 2 prompts"),
        ({"input_ids": [1], "sampling_params": {"heat": 1}}, "unsupported key 'heat'"),
        ({"input_ids": [1], "return_logprob": True, "logprob_start_len": 2}, "beyond the prompt"),
        ({}, "either text or input_ids"),
    ],
)
def test_bad_arguments_are_named(engine, arguments, cause):
    with pytest.raises(RequestError, match=cause):
        engine.generate(**arguments)


def test_a_random_seed_repeats_a_run_and_shutdown_ends_its_threads(tiny):
    threads, runs = threading.active_count(), []
    for _ in range(2):
        with Engine(tiny, skip_tokenizer_init=True, random_seed=3) as engine:
            results = engine.generate(input_ids=[[1], [1]], progress=False)
        runs.append([each["output_ids"] for each in results])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
    assert not [t for t in threading.enumerate()[threads:] if t.name.startswith("tidemill")]
    with pytest.raises(UnavailableError):
        engine.generate(input_ids=[1])


@pytest.mark.parametrize("model", ["ours", "transformers"])
def test_shutdown_gives_back_the_weights_and_the_cache(tmp_path, model):
    sizes = {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 4}
    family = {"ours": "llama", "transformers": "phi3"}[model]
    write_random_model(tmp_path, family, dtype="float32", pad_token_id=None, **sizes)

    def resident_mib():
        return psutil.Process().memory_info().rss >> 20

    # The first load also imports libraries, which stay.
    for _ in range(2):
        before, engine = resident_mib(), Engine(tmp_path, skip_tokenizer_init=True)
        engine.generate(input_ids=random_ids(200), sampling_params=SHORT)
        loaded = resident_mib()
        engine.shutdown()
    assert loaded - before > 150
    assert resident_mib() - before < (loaded - before) / 4


def test_chat_and_text(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with Engine(smol) as engine:
        answer = engine.chat(question, {"temperature": 0}, return_logprob=True)
        [first, _] = engine.generate(["One, two, three,", "Hi"], SHORT)
    assert "Paris" in answer["text"]
    assert answer["meta_info"]["finish_reason"] == {"type": "stop", "matched": 2}
    assert answer["text"].startswith(answer["meta_info"]["output_token_logprobs"][0][2])
    assert first["text"].startswith(" four")


def test_an_unknown_option_is_named(tiny):
    with pytest.raises(StartupError, match="no option 'mem_fraction'"):
        Engine(tiny, mem_fraction=1)


def test_a_refusal_says_which_prompt_is_at_fault(engine):
    with pytest.raises(RequestError, match=r"token id 999.*index 1 of 3"):
        engine.generate(input_ids=[[1], [999], [2]], sampling_params=SHORT)
    with pytest.raises(RequestError, match=r"temperature.*index 1 of 2"):
        engine.generate(input_ids=[[1], [2]], sampling_params=[SHORT, {"temperature": 9}])


def test_a_chat_has_its_roles_checked_and_takes_tools(tiny_chat):
    ask = [{"role": "user", "content": "Ring."}]
    bell = {"type": "function", "function": {"name": "ring_bell"}}
    with Engine(tiny_chat, kv_cache_memory="16MiB", max_model_len=512) as engine:
        [made] = engine.chat(ask, tools=[bell], tool_choice=bell)["tool_calls"]
        assert made["function"] == {"name": "ring_bell", "arguments": "{}"}
        with pytest.raises(RequestError, match=r"messages\[0\] needs a role.*index 1 of 2"):
            engine.chat([ask, [{"role": "User", "content": "a"}]])
        with pytest.raises(RequestError, match="needs content"):
            engine.chat([{"role": "user"}])
        with pytest.raises(RequestError, match="tools needs objects"):
            engine.chat(ask, tools=[{"name": "ring_bell"}])


def test_results_are_handed_over_as_they_finish(engine):
    handed, lengths = [], [{"max_new_tokens": count} for count in (200, 2, 100)]
    results = engine.generate(
        input_ids=[[5]] * 3, sampling_params=lengths, on_result=lambda *each: handed.append(each)
    )
    assert handed == [(place, results[place]) for place in (1, 2, 0)]
