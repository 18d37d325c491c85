import pytest


def slow(*cases):
    """Cases of a sweep that are left to `make test-slow`. A tuple holds one case's arguments."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.slow) for row in rows]


def sweep(cases, quick):
    """All of `cases`, of which `make test` runs those in `quick`."""
    assert all(case in cases for case in quick)
    return [*quick, *slow(*(case for case in cases if case not in quick))]
