"""Single operations against torch, at the sizes where their code paths change."""

import hashlib
from array import array

import pytest

from backends.models.matrix import Matrix
from backends.models.ops import Attention, Embed
from backends.weights.tensors import from_floats
from scheduler.step import Slice
from tests.support.cuda import (
    DECODED_DIGESTS,
    DTYPES,
    INTERPRETED,
    SCALES_AT,
    load_matrix,
    random_blocks,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def torch(gpu):
    import torch

    torch.manual_seed(0)
    with gpu.current():
        yield torch


def decoded(matrix):
    import torch

    from backends.cuda.kernels.launch import launch
    from backends.cuda.kernels.rowwise import embed

    tokens = torch.arange(matrix.outputs, dtype=torch.int32, device=matrix.values.device)
    values = tokens.new_empty((matrix.outputs, matrix.width), dtype=torch.float32)
    shape = matrix.width, matrix.stride, matrix.layout, 1024
    launch(embed, matrix.outputs, 1)(tokens, matrix.values, values, *shape)
    return values


@pytest.mark.parametrize("layout", SCALES_AT)
def test_quantised_blocks_decode_as_gguf_does(torch, gpu, layout):
    values = decoded(load_matrix(gpu, torch.float32, random_blocks(layout, 40, 768))).cpu().numpy()
    assert hashlib.sha256((values + 0).tobytes()).hexdigest() == DECODED_DIGESTS[layout]


@pytest.mark.parametrize("dtype", DTYPES[INTERPRETED:])
@pytest.mark.parametrize("layout", ["float", *SCALES_AT])
def test_a_row_has_one_product_in_every_tile_shape(torch, gpu, layout, dtype):
    from backends.cuda.products import multiply

    dtype, width = getattr(torch, dtype), 512 if layout.endswith("K") else 160
    if layout == "float":
        matrix = load_matrix(gpu, dtype, from_floats(torch.randn(37, width).numpy()))
    else:
        matrix = load_matrix(gpu, dtype, random_blocks(layout, 37, width))
    rows = torch.randn(200, width).to(gpu.device, dtype)
    together = multiply(rows, matrix, None)
    exact = rows.double() @ decoded(matrix).to(dtype).double().T
    torch.testing.assert_close(
        together.double(), exact, atol=1e-5 * exact.abs().max().item(), rtol=0
    )
    for first, end in ((0, 1), (133, 134), (60, 130)):
        assert torch.equal(multiply(rows[first:end].clone(), matrix, None), together[first:end])


@pytest.mark.parametrize(
    ("dtype", "window"),
    [("float16", None), ("float32", 270)]
    if INTERPRETED
    else [(dtype, window) for dtype in DTYPES for window in (None, 270)],
)
def test_attention_over_several_splits_has_the_same_bits_for_any_chunk(torch, gpu, dtype, window):
    from backends.cuda.batch import Batch
    from backends.cuda.paged_attention import PagedAttention

    heads, kv_heads, size = (2, 1, 24) if INTERPRETED else (32, 8, 128)
    widths = heads * size, kv_heads * size, kv_heads * size
    parts = (Embed(Matrix((from_floats(torch.zeros(1, width).numpy()),))) for width in widths)
    layer = Attention(*parts, size, size**-0.5, None, window)
    length, dtype = 560, getattr(torch, dtype)
    batch = Batch(gpu, [layer], length, length, 1)
    attention = PagedAttention([layer], batch, dtype, length)
    attention.allocate(length // 16)
    order = torch.randperm(length // 16)
    qkv = torch.randn(length, heads + 2 * kv_heads, size).to(gpu.device, dtype).float()
    queries, keys, values = qkv.transpose(0, 1).split([heads, kv_heads, kv_heads])
    # Most of the history goes straight into the cache: the interpreter would be slow to write it.
    for cache, history in zip(attention._cache[layer], (keys, values), strict=True):
        cache.fill_(torch.nan)
        cache[order[:30]] = history[:, :480].unflatten(1, (30, 16)).transpose(0, 1).to(dtype)

    def attend(start, end):
        tokens, table = array("i", [0]) * length, array("i", order.tolist())
        batch.load([Slice(tokens, length, start, end, end, end, end, table, None)])
        return attention(layer, qkv[start:end].flatten(1).clone())

    whole, at = attend(480, length), torch.arange(length, device=gpu.device)
    visible = (at <= at[:, None]) & (at > at[:, None] - (window or length))
    grouped = (each.repeat_interleave(heads // kv_heads, 0).double() for each in (keys, values))
    exact = torch.nn.functional.scaled_dot_product_attention(queries.double(), *grouped, visible)
    tolerance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    expected = exact.transpose(0, 1).flatten(1)[480:]
    torch.testing.assert_close(whole.double(), expected, atol=tolerance, rtol=0)
    for start, end in ((511, 512), (512, 513), (559, 560), (505, 530)):
        assert torch.equal(attend(start, end), whole[start - 480 : end - 480])
