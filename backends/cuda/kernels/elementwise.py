# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The ops that treat each value alone, or together with one of a second input."""

import triton
import triton.language as tl

_ROOT_HALF = tl.constexpr(0.5**0.5)
_TWICE_ROOT_TWO_OVER_PI = tl.constexpr(1.5957691216057308)


@triton.jit
def _one_input(x, form: tl.constexpr, factor, limit):
    if form == "silu":
        x *= tl.sigmoid(x)
    elif form == "gelu":
        x *= tl.sigmoid((x + 0.044715 * x * x * x) * _TWICE_ROOT_TWO_OVER_PI)
    elif form == "exact gelu":
        x *= 0.5 * (1 + tl.erf(x * _ROOT_HALF))
    elif form == "sigmoid":
        x = tl.sigmoid(x)
    elif form == "scale":
        x *= factor
    elif form == "cap":
        x = limit * (2 * tl.sigmoid(2 * x / limit) - 1)
    else:
        tl.static_assert(form == "identity")
    return x


@triton.jit
def elementwise(
    left,
    right,
    output,
    factor,
    limit,
    form: tl.constexpr,
    width: tl.constexpr,
    left_stride: tl.constexpr,
    right_stride: tl.constexpr,
    tile: tl.constexpr,
):
    """Most forms are a function of `left`, times `right` if there is one."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    mask = columns < width
    x = tl.load(left + row * left_stride + columns, mask=mask, other=0.0)
    if form == "weigh":
        x *= tl.sigmoid(tl.load(right + row * right_stride))
    elif right is None:
        x = _one_input(x, form, factor, limit)
    else:
        y = tl.load(right + row * right_stride + columns, mask=mask, other=0.0)
        if form == "add":
            x += y
        elif form == "clamped":
            # Unlike a minimum, these keep a NaN, so that a broken row is seen.
            x = tl.where(x > limit, limit, x)
            y = tl.where(y > limit, limit, tl.where(y < -limit, -limit, y))
            x = x * tl.sigmoid(factor * x) * (y + 1)
        else:
            x = _one_input(x, form, factor, limit) * y
    tl.store(output + row * width + columns, x, mask=mask)
