import itertools

from hypothesis import given
from hypothesis import strategies as st

from backends.contract.output import Delta, ToolCall, join_deltas
from backends.local.repeats import RepeatFilter

arguments = st.text("12", max_size=3).map(lambda digits: f"{{{digits}}}")


@given(st.lists(st.tuples(st.sampled_from("fg"), arguments), max_size=9), st.integers(1, 5))
def test_calls_pass_until_one_repeats(made, size):
    fresh = itertools.takewhile(lambda index: made[index] not in made[:index], range(len(made)))
    kept = made[: len(list(fresh))]
    assert filtered(made, size) == (kept, kept != made)


def test_a_call_that_is_cut_off_while_it_is_held_passes():
    made = [("f", '{"a": 1}'), ("f", '{"a"')]
    assert filtered(made, 1) == (made, False)


def filtered(made, size):
    repeats, passed = RepeatFilter(), []
    for index, (name, text) in enumerate(made):
        passed += repeats.push([ToolCall(index, f"id{index}", name)])
        for start in range(0, len(text), size):
            passed += repeats.push([ToolCall(index, arguments=text[start : start + size])])
    calls = join_deltas([Delta(tool_calls=passed + repeats.push([], last=True))]).tool_calls
    return [(each.name, each.arguments) for each in calls], repeats.has_repeated
