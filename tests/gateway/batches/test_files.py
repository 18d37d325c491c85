import contextlib
import random
import socket
import sqlite3
import stat

import openai
import pytest

from tests.support.batches import ended, parrot, row, submit, upload
from tests.support.dialects import ignored
from tests.support.server import wait_until

pytestmark = pytest.mark.slow

KIB = 1024
FORM = {"content-type": "multipart/form-data; boundary=b"}
PURPOSE = '--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
FILE = '--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\ntide\r\n'
END = "--b--\r\n"
KEYS = '[[keys]]\nkey = "ann"\n[[keys]]\nkey = "bob"\n'


def stored(tmp_path):
    """The names of the files' contents, and of the work under way."""
    return [path.name for path in (tmp_path / "state/batches").glob("*/*")]


def test_a_file_comes_back_as_it_was_sent_until_it_is_deleted(serve, tmp_path):
    content = random.Random(0).randbytes(3 << 20) + b"\r\n--"
    name = "../mar\u00e9e; \u6f6e'.jsonl"
    with serve(parrot()) as server:
        files = server.client.files
        expiry = {"anchor": "created_at", "seconds": 7200}
        file = upload(server.client, content, name, expires_after=expiry)
        openai.types.FileObject.model_validate(file.to_dict())
        assert (file.filename, file.bytes, file.purpose) == (name, len(content), "batch")
        assert file.expires_at == file.created_at + 7200
        assert files.wait_for_processing(file.id) == file
        assert files.content(file.id).content == content
        for path in (tmp_path / "state").rglob("*"):
            assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path
        assert stored(tmp_path) == [file.id]

        assert files.delete(file.id).deleted
        assert stored(tmp_path) == []
        for call in (files.retrieve, files.content, files.delete):
            with pytest.raises(openai.NotFoundError, match="no file has the id"):
                call(file.id)


def test_lists_go_page_by_page(serve):
    with serve(parrot()) as server:
        client = server.client
        batches = [ended(client, submit(client, [row(number)])) for number in range(5)]
        assert list(client.batches.list(limit=2)) == batches[::-1]
        inputs = [batch.input_file_id for batch in batches]
        page = client.files.list(limit=2, order="asc", purpose="batch")
        assert (page.first_id, page.last_id, page.has_more) == (*inputs[:2], True)
        assert [file.id for file in page] == inputs
        outputs = client.files.list(purpose="batch_output")
        assert [file.id for file in outputs] == [batch.output_file_id for batch in batches[::-1]]
        # Each page begins after a file that is gone.
        assert len([client.files.delete(file.id) for file in client.files.list(limit=3)]) == 10

        assert ignored(server.http.get("/v1/files?colour=red")) == {"colour"}
        for query in ("files?limit=0", "files?limit=x", "files?order=up", "batches?limit=101"):
            assert server.status(f"/v1/{query}") == 400


def test_a_bad_upload_is_refused_with_its_cause_and_leaves_nothing(serve, tmp_path):
    expiry = PURPOSE.replace("purpose", "expires_after[seconds]").replace("batch", "soon")
    causes = {
        PURPOSE + END: "file must be a file",
        FILE + END: "purpose",
        PURPOSE + FILE: "breaks off",
        PURPOSE + FILE + FILE + END: "twice",
        PURPOSE.replace("batch", "fine-tune") + FILE + END: "unless it is batch",
        PURPOSE.replace("batch", "x" * 5000) + FILE + END: "over 4096 bytes",
        PURPOSE + expiry + FILE + END: "expires_after",
        "tide": "malformed",
    }
    with serve(parrot(), "response_keep_days = 1") as server:
        for form, cause in causes.items():
            response = server.http.post("/v1/files", content=form, headers=FORM)
            assert response.status_code == 400, form
            assert cause in response.json()["error"]["message"]
        assert "multipart/form-data" in server.refusal("/v1/files", purpose="batch")["message"]
        with pytest.raises(openai.BadRequestError, match="at most 86400 seconds"):
            upload(server.client, b"", expires_after={"anchor": "created_at", "seconds": 86401})
        assert stored(tmp_path) == []


def test_an_upload_that_is_too_large_or_broken_off_leaves_nothing(serve, tmp_path):
    with serve(parrot() + "[limits]\nfile_bytes = 1000000\nbody_bytes = 1000\n") as server:
        with pytest.raises(openai.APIStatusError, match=r"413.*limits\.file_bytes"):
            upload(server.client, bytes(20_000_000))
        unannounced = iter([FILE.encode(), bytes(1_000_000)])
        assert server.http.post("/v1/files", content=unannounced, headers=FORM).status_code == 413

        server.headers = FORM
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(server.head("/v1/files", 900_000) + FILE.encode() + bytes(300_000))
            wait_until(lambda: stored(tmp_path))
        wait_until(lambda: not stored(tmp_path))
        assert upload(server.client, bytes(999_000)).bytes == 999_000


def test_each_key_has_its_share_of_the_room(serve):
    with serve(parrot() + KEYS, f"file_total_bytes = {1024 * KIB}") as server:
        ann, bob = (server.client.with_options(api_key=key) for key in ("ann", "bob"))
        first = upload(ann, bytes(500 * KIB))
        for client, size in ((ann, 20 * KIB), (bob, 300 * KIB), (bob, 20_000 * KIB)):
            with pytest.raises(openai.BadRequestError, match="file_total_bytes") as refusal:
                upload(client, bytes(size))
            assert refusal.value.code == "storage_quota_exceeded"
        upload(bob, bytes(200 * KIB))
        ann.files.delete(first.id)
        upload(ann, bytes(400 * KIB))


def test_a_server_that_stores_nothing_says_so(serve, tmp_path):
    with serve(parrot(), "store_responses = false") as server:
        with pytest.raises(openai.PermissionDeniedError, match="--no-store-responses"):
            upload(server.client, b"")
        assert server.status("/v1/batches") == 403
    assert not (tmp_path / "state/batches").exists()


def test_a_later_releases_store_is_left_alone(serve, tmp_path, caplog):
    with serve(parrot()) as server:
        file = upload(server.client, b"tide")
    with contextlib.closing(sqlite3.connect(tmp_path / "state/batches/index.db")) as database:
        database.execute("PRAGMA user_version = 2")
    with serve(parrot()) as server:
        assert server.status("/v1/files") == 403
        assert server.complete("still serving")["text"] == "still serving "
    assert "it has version 2; this release reads 1" in caplog.text
    assert stored(tmp_path) == [file.id]
