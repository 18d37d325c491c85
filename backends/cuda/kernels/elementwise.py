# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The ops that treat each value alone, or together with one of a second input."""

import triton
import triton.language as tl

_ROOT_HALF = tl.constexpr(0.5**0.5)
_TWICE_ROOT_TWO_OVER_PI = tl.constexpr(1.5957691216057308)


@triton.jit
def _one_input(x, function: tl.constexpr, factor, limit):
    if function == "silu":
        x *= tl.sigmoid(x)
    elif function == "gelu":
        x *= tl.sigmoid((x + 0.044715 * x * x * x) * _TWICE_ROOT_TWO_OVER_PI)
    elif function == "erf_gelu":
        x *= 0.5 * (1 + tl.erf(x * _ROOT_HALF))
    elif function == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif function == "signed_root":
        root = tl.sqrt_rn(tl.maximum(tl.abs(x), limit))
        x = tl.where(x > 0, root, tl.where(x < 0, -root, x))
    elif function == "sigmoid":
        x = tl.sigmoid(x)
    elif function == "scale":
        x *= factor
    elif function == "clamp":
        x = tl.where(x < factor, factor, tl.where(x > limit, limit, x))
    elif function == "cap":
        x = limit * (2 * tl.sigmoid(2 * x / limit) - 1)
    else:
        tl.static_assert(function == "identity")
    return x


@triton.jit
def elementwise(
    left,
    right,
    output,
    factor,
    limit,
    function: tl.constexpr,
    width: tl.constexpr,
    left_stride: tl.constexpr,
    right_stride: tl.constexpr,
    right_width: tl.constexpr,
    tile: tl.constexpr,
):
    """Apply a function to `left`. Most are then multiplied by `right`, if there is one."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    mask = columns < width
    x = tl.load(left + row * left_stride + columns, mask=mask, other=0.0)
    if function == "row_gate":
        x *= tl.sigmoid(
            tl.load(right + row * right_stride + columns // (width // right_width), mask)
        )
    elif right is None:
        x = _one_input(x, function, factor, limit)
    else:
        y = tl.load(right + row * right_stride + columns, mask=mask, other=0.0)
        if function == "add":
            x += y
        elif function == "clamped":
            # Unlike a minimum, these keep a NaN, so that a broken row is seen.
            x = tl.where(x > limit, limit, x)
            y = tl.where(y > limit, limit, tl.where(y < -limit, -limit, y))
            x = x * tl.sigmoid(factor * x) * (y + 1)
        else:
            x = _one_input(x, function, factor, limit) * y
    tl.store(output + row * width + columns, x, mask=mask)
