"""Attention over several splits of the cache, against torch."""

from array import array

import pytest

from backends.contract.sampling import SamplingParams
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.matrix import Matrix
from backends.runtime.group import ALONE
from backends.runtime.sequence_context import SequenceContext
from backends.runtime.sizing import Sizes
from backends.weights.tensors import from_floats
from scheduler.cache.kinds import PAGED
from scheduler.config import SchedulerConfig
from tests.support.cuda import DTYPES, INTERPRETED
from tests.support.slices import slice_of

pytestmark = pytest.mark.gpu

# Heads, KV heads and their size: Qwen3-4B's, Qwen3.5's, gpt-oss's and Gemma 4's widest.
REAL = [(32, 8, 128), (16, 4, 256), (64, 8, 64), (8, 1, 512)]
CASES = (
    [("float16", None, (2, 1, 24)), ("float32", 570, (2, 1, 24)), ("float16", 300, (1, 1, 160))]
    if INTERPRETED
    else [(dtype, window, REAL[0]) for dtype in DTYPES for window in (None, 570)]
    + [("bfloat16", None, heads) for heads in REAL[1:]]
)
LENGTH = 1056 if INTERPRETED else 8224
HISTORY = LENGTH - 64


@pytest.mark.parametrize(("dtype", "window", "shape"), CASES, ids=str)
def test_bits_are_the_same_for_any_chunk_and_any_shares(
    torch, gpu, dtype, window, shape, monkeypatch
):
    from backends.cuda.ops.launcher import DecoderLauncher

    (heads, kv_heads, size), dtype, blocks = shape, getattr(torch, dtype), LENGTH // 16
    widths = heads * size, kv_heads * size, kv_heads * size
    parts = (
        ops.Embed(Matrix(name, (from_floats(torch.zeros(1, width).numpy()),)))
        for name, width in zip("qkv", widths, strict=True)
    )
    layer = ops.Attention(*parts, size, size**-0.5, None, window)
    sizes = Sizes(LENGTH, SchedulerConfig({PAGED: blocks}), LENGTH)
    launcher = DecoderLauncher(Decoder(ops.Select(layer), LENGTH), gpu, ALONE, dtype, sizes)
    launcher.cache.allocate({PAGED: blocks})
    order = torch.randperm(blocks)
    qkv = torch.randn(LENGTH, heads + 2 * kv_heads, size).to(gpu.device, dtype).float()
    queries, keys, values = qkv.transpose(0, 1).split([heads, kv_heads, kv_heads])
    # Most of the history goes straight into the cache: the interpreter would be slow to write it.
    for cache, history in zip(launcher.cache.pages[layer], (keys, values), strict=True):
        cache.fill_(torch.nan)
        pages = history[:, :HISTORY].unflatten(1, (-1, 16)).transpose(0, 1)
        cache[order[: len(pages)]] = pages.to(dtype)

    def attend(start, end, programs, padded=0):
        monkeypatch.setattr(gpu, "programs", programs)
        tokens, table = array("i", [0]) * LENGTH, array("i", order.tolist())
        context = SequenceContext(SamplingParams(), 0)
        launcher.batch.load([slice_of(tokens, LENGTH, start, end, end, table, context)], padded)
        rows = qkv[start:end].flatten(1)
        rows = torch.nn.functional.pad(rows, (0, 0, 0, launcher.batch.rows - len(rows)), value=1e9)
        rotated = launcher.attention.rotate(layer, None, *rows.clone().split(widths, 1))
        [plan] = launcher.batch.plans.values()
        return launcher.attention.attend(layer, rotated, torch.float32), plan.item_count

    (whole, _), at = attend(HISTORY, LENGTH, 1), torch.arange(LENGTH, device=gpu.device)
    own = at[HISTORY:, None]
    visible = (at <= own) & (at > own - (window or LENGTH))
    grouped = (each.repeat_interleave(heads // kv_heads, 0).double() for each in (keys, values))
    exact = torch.nn.functional.scaled_dot_product_attention(
        queries[:, HISTORY:].double(), *grouped, visible
    )
    tolerance = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    torch.testing.assert_close(
        whole.double(), exact.transpose(0, 1).flatten(1), atol=tolerance, rtol=0
    )
    item_counts = set()
    # A split starts 32 rows after the history.
    for first, end, programs, padded in (
        (31, 32, 1, 0),
        (32, 33, 2, 2),
        (63, 64, 999, 0),
        (25, 41, 999, 48),
    ):
        got, shares = attend(HISTORY + first, HISTORY + end, programs, padded)
        assert torch.equal(got[: end - first], whole[first:end])
        item_counts.add(shares)
    assert len(item_counts) > 1
