import pytest

from backends.cuda.probe import why_no_cuda
from tests.support.cuda import INTERPRETED, dot_in_order


def pytest_addoption(parser, pluginmanager):
    """These tests need no pytest-asyncio, but pytest would reject its settings as unknown."""
    if not pluginmanager.has_plugin("asyncio"):
        for name in ("asyncio_mode", "asyncio_default_fixture_loop_scope"):
            parser.addini(name, "unused without pytest-asyncio")


@pytest.fixture(scope="session")
def gpu():
    if reason := why_no_cuda():
        pytest.skip(f"CUDA is not available: {reason}")
    from backends.cuda.gpu import open_gpu

    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            patch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", dot_in_order)
        yield open_gpu()
