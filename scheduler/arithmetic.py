"""Integer arithmetic that Python lacks a name for."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide, and round up."""
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple
