import pytest

from backends.cuda.probe import why_no_cuda
from tests.support.cuda import INTERPRETED, dot_in_order, quicken_interpreter


@pytest.fixture(scope="session")
def gpu():
    if reason := why_no_cuda():
        pytest.skip(f"CUDA is not available: {reason}")
    from backends.cuda.gpu import open_gpu

    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            patch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", dot_in_order)
            quicken_interpreter(patch)
        yield open_gpu()


@pytest.fixture
def torch(gpu):
    import torch

    torch.manual_seed(0)
    with gpu.current():
        yield torch
