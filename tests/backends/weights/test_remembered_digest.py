"""A second start does not hash the same weights again."""

import os
from contextlib import closing
from unittest import mock

import pytest

from backends.weights import digest
from backends.weights.open_files import OpenFiles


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digest, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(digest, "_SETTLED_SECONDS", -1)
    path = tmp_path / "model.gguf"
    path.write_bytes(b"a" * 2500)
    return path


def digest_and_chunks_read(model):
    with (
        mock.patch.object(digest, "_hash_chunk", wraps=digest._hash_chunk) as hashing,
        closing(digest.WeightsDigest(model, None, OpenFiles(), 2)) as started,
    ):
        return started.result(), hashing.call_count


def test_an_unchanged_file_is_read_once(model):
    first, chunks = digest_and_chunks_read(model)
    assert chunks == 3
    assert digest_and_chunks_read(model) == (first, 0)


def test_other_bytes_of_the_same_size_and_time_are_noticed(model):
    first, _ = digest_and_chunks_read(model)
    before = model.stat()
    while model.stat().st_ctime_ns == before.st_ctime_ns:
        model.write_bytes(b"b" * 2500)
        os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest_and_chunks_read(model)[0] != first


def test_a_file_that_was_just_written_is_not_remembered(model, monkeypatch):
    monkeypatch.setattr(digest, "_SETTLED_SECONDS", 3600)
    assert digest_and_chunks_read(model) == digest_and_chunks_read(model)


@pytest.mark.parametrize("damage", [lambda kept: kept[:40], lambda kept: bytes(len(kept))])
def test_damaged_hashes_are_made_again(model, damage):
    first = digest_and_chunks_read(model)
    [kept] = (model.parent / "cache").glob("*/*/*")
    kept.write_bytes(damage(kept.read_bytes()))
    assert digest_and_chunks_read(model) == first


def test_a_cache_folder_that_cannot_be_written_does_no_harm(model):
    (model.parent / "cache").write_text("a file")
    assert digest_and_chunks_read(model) == digest_and_chunks_read(model)
