"""Drafts change no bit of a reply that has a grammar or a thinking budget."""

import random

import pytest

from backends.contract.request import Chat, Constraint, GenerationRequest, Tools
from backends.contract.sampling import SamplingParams
from scheduler.step import CacheLostError
from tests.support.drafts import keep_first_costs
from tests.support.families import FAMILIES
from tests.support.local import load, run
from tests.support.marks import slow
from tests.support.models import write_random_model
from tests.support.stand_in import write_stand_in
from tests.support.templates import closed, says, source_of, tool

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
WORD = {"type": "string", "maxLength": 12}
SCHEMAS = [
    closed(harbour_name=WORD, is_open={"type": "boolean"}),
    closed(gates={"type": "array", "items": {"enum": ["open", "opening", 7]}, "maxItems": 5}),
    closed(),
]
CONSTRAINTS = [
    *(Constraint("json", schema) for schema in SCHEMAS),
    Constraint("regex", r"((high|low) tide at [0-9]{2}, ){1,6}"),
    Constraint("choice", ["The mill is turning.", "The mill stands still."]),
]
TOOLS = [tool(f"tool_{number}", schema) for number, schema in enumerate(SCHEMAS)]


@pytest.fixture(scope="module", params=["qwen3.5", *slow("llama")])
def folder(request, tmp_path_factory):
    """A model with random weights and a real template. Returns it with the ids of `MARKERS`."""
    folder = tmp_path_factory.mktemp("model")
    words = tmp_path_factory.mktemp("words")
    tokenizer = write_stand_in(words, source_of("Qwen3-0.6B"), MARKERS)
    family, settings = FAMILIES.get(request.param, (request.param, {}))
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    write_random_model(folder, family, **settings | sizes, eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(folder)
    return folder, tokenizer.convert_tokens_to_ids(MARKERS)


def random_request(draw, marker_ids):
    constraint = draw.choice([None, None, draw.choice(CONSTRAINTS)])
    tools = draw.choice([None, Tools(TOOLS), Tools(TOOLS, "required")])
    budget = draw.choice([None, 1, 6, 20])
    chat = Chat([says("user", "When is high tide?")], tools=tools, thinking_budget=budget)
    sampling = SamplingParams(
        temperature=draw.choice([0, 0.3, 1]),
        seed=draw.randrange(3),
        max_tokens=draw.randint(30, 90),
        repetition_penalty=draw.choice([1, 1.2]),
        stop=draw.choice([(), (), ("e",), ("7", "true")]),
        logit_bias={token: draw.uniform(0, 7) for token in marker_ids},
    )
    return GenerationRequest([chat], sampling, constraint=constraint, logprobs=3)


def outcome(choice):
    return choice.tokens, choice.reasoning, choice.text, choice.tool_calls, choice.finish_reason


def lose_cache_at_random(model, draw, monkeypatch):
    """Have some steps fail in the way that preempts every sequence, with its draft in flight."""
    runner = model.loaded.runner
    execute = runner.execute

    def unreliable(step):
        if draw.random() < 0.05:
            raise CacheLostError(model.loaded.sizes.scheduler)
        return execute(step)

    monkeypatch.setattr(runner, "execute", unreliable)


def test_drafts_change_no_bit_under_grammars_budgets_stops_and_preemption(folder, monkeypatch):
    keep_first_costs(monkeypatch)
    path, marker_ids = folder
    draw = random.Random(0)
    requests = [random_request(draw, marker_ids) for _ in range(24)]
    with load(path, skip_tokenizer_init=False, speculation=False) as model:
        expected = list(map(outcome, run(model, *requests)))
    assert any(calls for _, _, _, calls, _ in expected)

    with load(path, skip_tokenizer_init=False, draft_model=str(path)) as model:
        # The first round has the draft model, and the second the first one's replies too.
        for is_preempted in (False, True):
            if is_preempted:
                lose_cache_at_random(model, draw, monkeypatch)
            for start in range(0, len(requests), 2):
                got = run(model, *requests[start : start + 2])
                assert list(map(outcome, got)) == expected[start : start + 2]
        stats = model.engine.stats()
    assert 100 < stats.accepted_tokens < stats.draft_tokens
    assert stats.preemptions > 0
