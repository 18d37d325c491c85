import numpy as np
import pytest

from backends.cuda.probe import why_no_cuda
from tests.support.cuda import INTERPRETED


def _dot_in_order(_builder, left, right, start, *_):
    """One chain over K for each element, as on a GPU. BLAS, which the interpreter would call,
    sums a row differently in different places of a tile."""
    terms = np.multiply(left.data[:, :, None], right.data[None], dtype=np.float32, order="C")
    return type(start)(np.add.reduce(terms, axis=1) + start.data, start.dtype.scalar)


@pytest.fixture(scope="session")
def gpu():
    if reason := why_no_cuda():
        pytest.skip(f"CUDA is not available: {reason}")
    from backends.cuda.gpu import open_gpu

    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            patch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", _dot_in_order)
        yield open_gpu()
