"""POST /v1/decisions and POST /v1/systemone"""

import ollama
import openai
import pytest

from tests.support.decisions import QUESTIONS, TICKET, largest_difference, reference_pipeline
from tests.support.dialects import ignored
from tests.support.models import QUICK, SMOL

DECISIONS, SYSTEM_ONE = "/v1/decisions", "/v1/systemone"
REFUND = {"type": "predicate", "instructions": QUESTIONS["refund"]["instructions"]}
# The same as "team" and "urgency".
TEAM = {
    "type": "choice",
    "name": "team",
    "instructions": "Which team should handle this?",
    "choices": [
        {"value": "technical", "description": "Software errors"},
        {"value": "billing", "description": "Payments"},
        {"value": "other"},
    ],
}
URGENCY = {
    "type": "score",
    "name": "urgency",
    "instructions": [{"type": "input_text", "text": "How urgent is it?"}],
    "levels": [{"label": label} for label in QUESTIONS["urgency"]["criteria"]],
}
CALL = {"type": "function_call", "call_id": "1", "name": "look_up", "arguments": "{}"}
CONVERSATION = [
    {"role": "system", "content": "You work in a shop."},
    {"role": "user", "content": [{"type": "input_json", "data": {"order": 7}}]},
    CALL,
    {"type": "function_call_output", "call_id": "1", "output": "Charged twice."},
]
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.fixture(scope="module")
def answers(server):
    return server.post(SYSTEM_ONE, state=TICKET, questions=QUESTIONS)["answers"]


@pytest.mark.slow
def test_the_answers_are_those_of_transformers_pipeline(answers, smol, smol_reference):
    wanted = reference_pipeline(smol, smol_reference)({"state": TICKET, "questions": QUESTIONS})
    assert largest_difference(answers, wanted) < 0.01
    assert answers["team"]["choice"] == wanted["team"]["choice"]
    assert answers["urgency"]["legend"] == wanted["urgency"]["legend"]


def test_ollamas_client_gets_its_answers(server, answers):
    with ollama.Client(server.url) as client:
        reply = client.systemone(SMOL, TICKET, QUESTIONS, keep_alive="5m")
        with pytest.raises(ollama.ResponseError, match="1 to 400 questions"):
            client.systemone(SMOL, TICKET, {})
    assert {name: answer.model_dump() for name, answer in reply.answers.items()} == answers
    assert (reply.model, reply.usage.output_tokens) == (SMOL, 0)


def test_openais_client_gets_the_same_answers(server, answers):
    raw = server.client.decisions.with_raw_response.create(
        model=SMOL, input=TICKET, questions=[REFUND, TEAM, URGENCY]
    )
    reply = openai.types.Decision.model_validate_json(raw.text)
    refund, team, urgency = raw.parse().answers
    assert [each.name for each in reply.answers] == [None, "team", "urgency"]
    assert refund.probability == answers["refund"]["noul"]
    by_value = {each.value: each.probability for each in team.probabilities}
    assert by_value == answers["team"]["probabilities"]
    assert (team.choice, team.confidence) == tuple(
        map(answers["team"].get, ("choice", "confidence"))
    )
    assert urgency.score == answers["urgency"]["score"]
    assert [(each.value, each.label) for each in urgency.probabilities][2] == (2, "Today")
    assert reply.usage.input_tokens_details.cached_tokens >= 16


def test_an_answer_has_the_same_bits_alone(server, answers):
    for name in ("spam", "urgency"):
        alone = {name: QUESTIONS[name]}
        reply = server.post(SYSTEM_ONE, state=TICKET, questions=alone, cache_salt=name)
        assert reply["answers"] == {name: answers[name]}


def test_400_questions_pass_through_a_shorter_queue(in_process, quick_backend):
    questions = [REFUND | {"instructions": f"{number}?"} for number in range(400)]
    with in_process(quick_backend(settings="max_waiting = 64")) as running:
        reply = running.post(DECISIONS, input="sea " * 3000, questions=questions)
        last = running.post(DECISIONS, input="sea " * 3000, questions=questions[-1:])
    assert len({each["probability"] for each in reply["answers"]}) == 400
    assert reply["answers"][-1:] == last["answers"]
    # Whole prompts would pass limits.prompt_tokens.
    assert last["usage"]["input_tokens"] < reply["usage"]["input_tokens"] < 3000 + 400 * 40


@pytest.mark.parametrize("path", [SYSTEM_ONE, DECISIONS])
def test_a_receipt_covers_every_question(quick, path):
    def asking(last):
        if path == DECISIONS:
            return {"input": "a", "questions": [TEAM, REFUND | {"instructions": last}]}
        return {
            "state": "a",
            "questions": QUESTIONS | {"z": {"type": "noul", "instructions": last}},
        }

    first = quick.post(path, **asking("Ebb?"))
    assert (
        quick.post(path, **asking("Ebb?"), receipt=first["receipt"])["answers"] == first["answers"]
    )
    assert "what differs: prompt" in str(
        quick.refusal(path, 409, **asking("Flood?"), receipt=first["receipt"])
    )


def test_true_and_its_spelling_are_two_choices(quick):
    values = [True, "true", False]
    question = TEAM | {"choices": [{"value": value} for value in values]}
    [answer] = quick.post(DECISIONS, input="a", questions=[question])["answers"]
    assert repr([each["value"] for each in answer["probabilities"]]) == repr(values)
    best = max(answer["probabilities"], key=lambda each: each["probability"])
    assert repr(answer["choice"]) == repr(best["value"])


def test_a_conversation_is_the_input_and_hints_are_reported(quick):
    hint = {"prompt_cache_options": {"ttl": "30m"}}
    reply = quick.send(DECISIONS, input=CONVERSATION, questions=[REFUND], **hint)
    assert ignored(reply) == {"prompt_cache_options"}
    other = [*CONVERSATION[:-1], CONVERSATION[-1] | {"output": "All is well."}]
    assert (
        quick.post(DECISIONS, input=other, questions=[REFUND])["answers"] != reply.json()["answers"]
    )


def test_a_router_gives_the_same_answers(quick, in_process):
    config = f'[[backends]]\nkind = "upstream"\nmodel = "{QUICK}"\nurl = "{quick.url}"\n'
    with in_process(config) as router:
        for path, body in [
            (SYSTEM_ONE, {"state": {"ticket": TICKET}, "questions": QUESTIONS}),
            (DECISIONS, {"input": CONVERSATION, "questions": [REFUND, TEAM, TEAM, URGENCY]}),
        ]:
            direct, forwarded = quick.post(path, **body), router.post(path, **body)
            assert forwarded["answers"] == direct["answers"]
            assert forwarded["receipt"] == direct["receipt"]
            assert forwarded["usage"]["input_tokens"] == direct["usage"]["input_tokens"]


def test_a_plugin_that_only_generates_is_not_asked(in_process):
    with in_process('[[backends]]\nkind = "parrot"\nmodel = "polly"') as polly:
        refusal = polly.refusal(DECISIONS, input="a", questions=[REFUND])
    assert "cannot answer questions" in refusal["message"]


def choice_of(count):
    return {"type": "choice", "criteria": dict.fromkeys(map(str, range(count)))}


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ({"type": "essay"}, "needs a type"),
        ({"type": ["noul"]}, "needs a type"),
        ({"type": "noul"}, "needs instructions"),
        ({"type": "noul", "instructions": 5}, "text, an object or a list"),
        ({"type": "noul", "instructions": "a", "criteria": {"maybe": "b"}}, '"true" and "false"'),
        ({"type": "noul", "instructions": "a", "options": []}, "has 'options'"),
        ({"type": "choice", "criteria": ["a", "b"]}, "from each option"),
        ({"type": "score", "criteria": ["a", None]}, "the lowest first"),
        ({"type": "score", "criteria": []}, "1 to 255 options, and has 0"),
        (choice_of(256), "1 to 255 options, and has 256"),
        (choice_of(27), "has 27 options, and this model's vocabulary has labels for 26"),
        ({"type": "noul", "instructions": "sea " * 9000}, "maximum context length is 8192"),
    ],
)
def test_a_bad_question_is_named(quick, question, words):
    refusal = quick.refusal(
        SYSTEM_ONE, state="a", questions={"good": choice_of(2), "bad": question}
    )
    assert words in refusal
    assert "'bad'" in refusal


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"state": None}, "either state or messages"),
        ({"state": "sea " * 9000}, "maximum context length"),
        ({"images": ["AAAA"]}, "text only"),
        ({"assets": {"<a>": {}}}, "use images"),
        ({"questions": dict.fromkeys(map(str, range(401)), QUESTIONS["spam"])}, "has 401"),
    ],
)
def test_system_one_refuses(quick, body, words):
    assert words in quick.refusal(SYSTEM_ONE, **{"state": "a", "questions": QUESTIONS} | body)


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": []}, "input", "at least one item"),
        ({"input": [{"role": "user", "content": [PICTURE]}, CALL]}, "input", "text only"),
        ({"questions": [REFUND] * 401}, "questions", "at most 400"),
        ({"questions": [REFUND | {"instructions": [PICTURE]}]}, "questions", "put it into input"),
        ({"questions": [REFUND | {"instructions": ""}]}, "questions", "needs instructions"),
        ({"questions": [TEAM | {"choices": [{"value": "a"}] * 2}]}, "questions", "twice"),
        ({"questions": [TEAM | {"choices": [{"value": "a"}]}]}, "questions", "at least 2"),
    ],
)
def test_decisions_refuses(quick, body, param, words):
    refusal = quick.refusal(DECISIONS, **{"input": "a", "questions": [REFUND]} | body)
    assert refusal["param"] == param
    assert words in refusal["message"]
