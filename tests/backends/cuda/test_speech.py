import pytest

from tests.support.cuda import DTYPES
from tests.support.whisper import assert_hears_like_transformers, write_random_whisper

pytestmark = pytest.mark.gpu
TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.3}


@pytest.mark.parametrize("dtype", DTYPES)
def test_whisper_matches_transformers(gpu, torch, dtype, tmp_path):
    from backends.cuda.loading import load_on_cuda

    def load(decoder, options):
        return load_on_cuda(decoder, options, gpu)

    reference = write_random_whisper(tmp_path)
    assert_hears_like_transformers(tmp_path, reference, load, "cuda", dtype, TOLERANCES[dtype])
