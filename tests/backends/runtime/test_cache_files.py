import os
import shutil
import stat
import time

import pytest

from backends.contract.errors import StartupError
from backends.runtime.cache_files import CacheFiles
from scheduler.cache.manager import CacheKey

CONTENT, FILE_BYTES = bytes(range(256)) * 4, 1024 + 52


def files_in(folder, limit=1 << 20, scope="weights"):
    return CacheFiles(str(folder), limit, scope, {"blocks": len(CONTENT), "states": len(CONTENT)})


def item(number):
    return CacheKey("blocks", b"%d" % number)


def test_files_are_private_and_belong_to_one_scope_and_part(tmp_path):
    files = files_in(tmp_path / "new")
    assert files.write(item(0), CONTENT, 5)
    [path] = files.folder.iterdir()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]
    assert files_in(tmp_path / "new").read(item(0)) == CONTENT
    assert not files_in(tmp_path / "new", scope="other weights").has(item(0))
    assert not files.has(CacheKey("states", item(0).digest))


def test_the_form_of_version_1(tmp_path):
    name = "4dfe58ff2adbfcd4922727787a6b046c5d10c078c8d51c555c2f71470082a63c"
    files = CacheFiles(str(tmp_path), 1000, "weights", {"blocks": 2})
    stored = b"tidemill-kv \1\0\0\0" + bytes.fromhex(name) + b"ab" + bytes.fromhex("b3135a95")
    (files.folder / name).write_bytes(stored)
    assert files.read(item(0)) == b"ab"


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-1],
        lambda own, other: own + b"\0",
        lambda own, other: own[:500] + bytes([own[500] ^ 1]) + own[501:],
        lambda own, other: bytes(len(own)),
        lambda own, other: other,
    ],
)
def test_a_damaged_file_is_dropped(tmp_path, damage):
    files = files_in(tmp_path)
    for number in range(2):
        files.write(item(number), CONTENT, 5 + number)
    own, other = sorted(files.folder.iterdir(), key=os.path.getmtime)
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert (files.read(item(0)), files.has(item(0)), files.errors) == (None, False, 1)
    assert files.read(item(1)) == CONTENT


def test_the_least_recently_used_go_first_and_nothing_else_does(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    files = files_in(tmp_path, limit := 32 * FILE_BYTES)
    for number in range(100):
        assert files.write(item(number), CONTENT, 10 + number)
        assert files.renew(item(0), 10.5 + number)
        assert sum(each.stat().st_size for each in files.folder.iterdir()) <= limit
    kept = [number for number in range(100) if files.has(item(number))]
    assert kept == [0, *range(101 - len(kept), 100)]
    assert len(kept) >= 29
    assert (tmp_path / "notes.txt").exists()


def test_a_chain_that_is_too_long_keeps_its_start(tmp_path):
    files, now = files_in(tmp_path, 8 * FILE_BYTES), time.time()
    written = [files.write(item(number), CONTENT, now - number) for number in range(12)]
    assert written == [files.has(item(n)) for n in range(12)] == [True] * 8 + [False] * 4


def test_two_writers_stay_near_the_limit_together(tmp_path):
    both = [files_in(tmp_path, 64 * FILE_BYTES) for _ in range(2)]
    for number in range(400):
        both[number % 2].write(item(number), CONTENT, 10 + number)
        assert len(os.listdir(both[0].folder)) <= 64 + 2 * 5


def test_an_unusable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"cannot use .*file as kv_cache_dir: Not a directory"):
        files_in(tmp_path / "file")
    (tmp_path / "tidemill-kv").symlink_to(tmp_path)
    with pytest.raises(StartupError, match="is not a folder of this user's"):
        files_in(tmp_path)


@pytest.mark.parametrize("removed", ["a", "a/b", "a/b/tidemill-kv"])
def test_a_removed_folder_is_made_again(tmp_path, removed):
    files = files_in(tmp_path / "a" / "b")
    assert files.write(item(0), CONTENT, 5)
    shutil.rmtree(tmp_path / removed)
    assert files.write(item(0), CONTENT, 5)
    assert files.read(item(0)) == CONTENT
    assert stat.S_IMODE(files.folder.stat().st_mode) == 0o700


def test_nothing_is_written_through_a_link_that_takes_the_folders_place(tmp_path):
    files = files_in(tmp_path / "cache")
    (tmp_path / "other").mkdir()
    files.folder.rmdir()
    files.folder.symlink_to(tmp_path / "other")
    assert not files.write(item(0), CONTENT, 5)
    assert not any((tmp_path / "other").iterdir())
