import pytest

from backends.cpu.loading import load_on_cpu
from tests.support.marks import slow
from tests.support.whisper import assert_hears_like_transformers, write_random_whisper


@pytest.mark.parametrize(
    ("dtype", "settings"), slow(("auto", {}), ("float32", {"tie_word_embeddings": False}))
)
def test_a_random_whisper_matches_transformers(tmp_path, dtype, settings):
    reference = write_random_whisper(tmp_path, **settings)
    assert_hears_like_transformers(tmp_path, reference, load_on_cpu, "cpu", dtype, 0.003)
