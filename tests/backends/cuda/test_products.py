"""Weights and their products against torch, at the sizes where their code paths change."""

import hashlib

import pytest

from backends.weights.formats import KERNEL_FORMATS
from backends.weights.tensors import from_floats
from tests.support.cuda import (
    DECODED_DIGESTS,
    DTYPES,
    FORMATS,
    INTERPRETED,
    load_matrix,
    random_blocks,
)

pytestmark = pytest.mark.gpu


# Qwen3-4B's, as outputs and inputs: queries with keys and values, output, gate with up, and down.
REAL_SHAPES = [(6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)]


def decoded(matrix):
    import torch

    from backends.cuda.kernels.launch import launch
    from backends.cuda.kernels.rowwise import embed

    count, width = matrix.outputs, matrix.width
    ids = torch.arange(count, dtype=torch.int32, device=matrix.values.device)
    values = ids.new_empty((count, width), dtype=torch.float32)
    launch(embed, -(-count // 64), -(-width // 64))(
        ids, ids, matrix.values, values, count, matrix.height, width, matrix.layout, 64
    )
    return values


def random_matrix(torch, gpu, layout, dtype, *shape):
    is_float = layout == "float"
    stored = from_floats(torch.randn(shape).numpy()) if is_float else random_blocks(layout, *shape)
    return load_matrix(gpu, dtype, stored)


def assert_one_product(torch, matrix, dtype, counts):
    """The last rows of all, alone in steps of these sizes. Returns how those steps were cut."""
    from backends.cuda.products import Multiplier, cut

    device, most = matrix.values.device, max(counts)
    rows, multiply = torch.randn(most, matrix.width).to(device, dtype), Multiplier(device)
    residual = torch.randn(most, matrix.outputs).to(device)
    together = multiply(rows, matrix, residual)
    exact = rows.double() @ decoded(matrix).to(dtype).double().T + residual
    error = (together - exact).abs().max() / exact.abs().max()
    assert error < 3e-5
    for count in set(counts) - {most}:
        alone = multiply(rows[-count:].clone(), matrix, residual[-count:].clone())
        assert torch.equal(alone, together[-count:]), count
    return {cut(count, matrix, dtype) for count in counts}


@pytest.mark.parametrize("layout", FORMATS)
def test_quantised_blocks_decode_as_gguf_does(torch, gpu, layout):
    values = decoded(load_matrix(gpu, torch.float32, random_blocks(layout, 40, 768))).cpu().numpy()
    assert hashlib.sha256((values + 0).tobytes()).hexdigest() == DECODED_DIGESTS[layout]


@pytest.mark.parametrize("layout", ["float", *FORMATS])
def test_each_format_has_one_product_in_every_tile(torch, gpu, layout):
    dtype, block = (
        getattr(torch, DTYPES[-1]),
        KERNEL_FORMATS[layout].block_values if layout in FORMATS else 32,
    )
    matrix = random_matrix(torch, gpu, layout, dtype, 37, 256 + block)
    assert len(assert_one_product(torch, matrix, dtype, (1, 70))) == 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sum_has_the_same_bits_in_one_program_and_in_several(torch, gpu, dtype, monkeypatch):
    monkeypatch.setattr("backends.cuda.products.ENOUGH_BLOCKS", 6)
    dtype = getattr(torch, dtype)
    matrix = random_matrix(torch, gpu, "float", dtype, 130, 600)
    cuts = assert_one_product(torch, matrix, dtype, (1, 17, 65, 129, 257))
    assert {sharers for _, sharers in cuts} == {1, 3}
    assert dtype == torch.float32 or len(cuts) == 5


@pytest.mark.parametrize(
    ("layout", "shape"),
    [("float", REAL_SHAPES[1])]
    if INTERPRETED
    else [(layout, shape) for layout in ("float", "Q4_K", "Q6_K") for shape in REAL_SHAPES],
    ids=str,
)
def test_real_shapes_have_one_product_in_every_tile(torch, gpu, layout, shape):
    dtype = getattr(torch, DTYPES[-1])
    counts = (1, 2) if INTERPRETED else (1, 16, 33, 64, 200, 256, 512, 2048)
    assert_one_product(torch, random_matrix(torch, gpu, layout, dtype, *shape), dtype, counts)
