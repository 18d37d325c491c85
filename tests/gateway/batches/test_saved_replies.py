"""What the check of a saved reply compares, and what it lets differ."""

import pytest

from backends.contract.fingerprint import have_other_formats
from gateway.batches.saved_replies import first_difference


@pytest.mark.parametrize("name", ["model", "store", "created", "receipt", "cached_tokens"])
def test_a_question_or_an_option_is_compared_whatever_its_name(name):
    def reply(truth, share):
        return {"answers": {name: {"noul": truth}, "where": {"probabilities": {name: share}}}}

    made = reply(0.75, 0.5)
    assert first_difference(reply(0.75, 0.5), made) is None
    assert first_difference(reply(0.25, 0.5), made) == (
        f"'body.answers.{name}.noul' is 0.25, and the model's 0.75"
    )
    assert f"where.probabilities.{name}' is 1," in first_difference(reply(0.75, 1), made)


def test_what_depends_on_the_server_may_differ():
    def reply(number):
        details = {"cached_tokens": number}
        return {
            "created": number,
            "model": f"name {number}",
            "usage": {"prompt_tokens_details": details, "input_tokens_details": details},
            "output": [{"encrypted_content": str(number)}],
        }

    assert first_difference(reply(1), reply(2)) is None


def test_a_number_may_be_respelled_and_is_no_truth_value():
    assert first_difference({"score": 1}, {"score": 1.0}) is None
    assert first_difference({"choice": 1}, {"choice": True}) == (
        "'body.choice' is 1, and the model's True"
    )


@pytest.mark.parametrize(
    ("theirs", "ours", "is_other"),
    [
        ("cpu-v2-q4_0-a8-tp1", "cpu-v2-bf16-a16-tp1", True),
        ("cpu-v2-bf16-a16-kv8-tp2", "cpu-v2-bf16-a16-tp1", True),
        ("cuda-v2-l4-q4_0-bf16-tp1", "cuda-v2-h200-bf16-bf16-tp1", True),
        ("cpu-v2-bf16-a16-tp2", "cpu-v2-bf16-a16-tp1", False),
        ("cpu-v2-bf16-a16-shortrope-nofma-tp1", "cpu-v2-bf16-a16-tp1", False),
        ("cuda-v2-l4-bf16-bf16-tp1", "cuda-v2-h200-bf16-bf16-tp1", False),
        ("cuda-v2-l4-bf16-bf16-tp1", "cpu-v2-bf16-a16-tp1", False),
        ("cpu-v1-bf16-tp1", "cpu-v2-bf16-a16-tp1", False),
    ],
)
def test_another_machine_is_not_taken_for_a_cheaper_format(theirs, ours, is_other):
    assert have_other_formats(f"tidemill-{theirs}", f"tidemill-{ours}") is is_other
