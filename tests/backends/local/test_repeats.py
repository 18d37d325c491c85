import pytest

from backends.contract.output import Delta, ToolCall, join_deltas
from backends.local.repeats import RepeatFilter

A, B = '{"a": 1}', '{"a": 12}'


@pytest.mark.parametrize(
    ("made", "kept"),
    [
        ([("f", A), ("f", A), ("f", B)], 1),
        ([("f", A), ("f", B), ("g", A), ("f", A)], 3),
        ([("f", A), ("f", A[:4])], 2),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 99])
def test_calls_pass_until_one_repeats(made, kept, size):
    repeats, passed = RepeatFilter(), []
    for index, (name, arguments) in enumerate(made):
        passed += repeats.push([ToolCall(index, f"id{index}", name)])
        for start in range(0, len(arguments), size):
            passed += repeats.push([ToolCall(index, arguments=arguments[start : start + size])])
    calls = join_deltas([Delta(tool_calls=passed + repeats.push([], last=True))]).tool_calls
    assert [(each.name, each.arguments) for each in calls] == made[:kept]
    assert repeats.has_repeated == (kept < len(made))
