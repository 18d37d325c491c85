import json
import time
from pathlib import Path

import openai
import pytest

from gateway.batches import records
from tests.support.batches import (
    answered,
    echoes,
    ended,
    error_codes,
    jsonl,
    parrot,
    results,
    row,
    submit,
    texts,
    upload,
)
from tests.support.server import CHAT, TEXT, wait_until

DAY = 86400
KEYS = '[[keys]]\nkey = "ann"\n[[keys]]\nkey = "bob"\n'
# A parrot that pauses takes minutes over this.
ENDLESS = "tide " * 20_000
STUCK = [row(0), row(1), row(2, ENDLESS), row(3)]


def move_clock(monkeypatch, seconds):
    """Move only the clock of files and batches."""
    clock = {"time": lambda: time.time() + seconds, "time_ns": time.time_ns}
    monkeypatch.setattr(records, "time", type("Clock", (), clock))


def test_the_openai_client_gets_a_batch_answered(quick):
    client = quick.client
    rows = [row(number, seed=number, max_tokens=5) for number in range(4)]
    rows.insert(2, row("hot", temperature=-1))
    expiry = {"anchor": "created_at", "seconds": 3600}
    started = submit(client, rows, metadata={"run": "7"}, output_expires_after=expiry)
    assert (started.status, started.request_counts.total) == ("in_progress", 5)

    batch = ended(client, started)
    openai.types.Batch.model_validate(batch.to_dict())
    assert (batch.status, batch.metadata) == ("completed", {"run": "7"})
    assert batch.request_counts.to_dict() == {"total": 5, "completed": 4, "failed": 1}
    live = {each["custom_id"]: quick.post(CHAT, **each["body"]) for each in rows[:2] + rows[3:]}
    assert texts(client, batch) == [
        (name, reply["choices"][0]["message"]["content"]) for name, reply in live.items()
    ]
    assert batch.usage.input_tokens == sum(each["usage"]["prompt_tokens"] for each in live.values())
    assert batch.usage.output_tokens == 20
    output = client.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 3600)
    [failure] = results(client, batch.error_file_id)
    assert (failure["custom_id"], failure["error"]["line"]) == ("row-hot", 3)
    assert failure["response"]["body"]["error"]["param"] == "temperature"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "endpoint", "body", "field"),
    [
        ("chat", TEXT, {"prompt": "tide", "max_tokens": 4, "seed": 1}, "choices"),
        ("chat", "/v1/responses", {"input": "tide", "max_output_tokens": 16}, "status"),
        ("embed", "/v1/embeddings", {"input": ["ebb", "flow"]}, "data"),
        ("rerank", "/v1/rerank", {"query": "tide", "documents": ["ebb", "flow"]}, "results"),
    ],
)
def test_each_endpoint_answers_a_row_as_it_answers_live(retriever, model, endpoint, body, field):
    server = retriever(model)
    rows = [{"custom_id": "a", "url": endpoint, "body": body | {"model": model}}]
    batch = ended(server.client, submit(server.client, rows, endpoint))
    [result] = results(server.client, batch.output_file_id)
    live = server.post(endpoint, **body)
    assert result["response"]["body"][field] == live[field]
    assert (batch.model, batch.usage.total_tokens) == (model, live["usage"]["total_tokens"])


@pytest.mark.slow
def test_a_batch_counts_the_tokens_of_system_one(retriever):
    server = retriever("chat")
    endpoint = "/v1/systemone"
    body = {"state": "Ebb", "questions": {"low": {"type": "noul", "instructions": "Is it low?"}}}
    rows = [{"custom_id": "a", "url": endpoint, "body": body | {"model": "chat"}}]
    usage = ended(server.client, submit(server.client, rows, endpoint)).usage
    tokens = server.post(endpoint, **body)["usage"]["input_tokens"]
    assert (usage.input_tokens, usage.total_tokens) == (tokens, tokens)


@pytest.mark.slow
def test_files_as_editors_save_them_work_like_clean_ones(serve):
    rows = [row(number, f"mar\u00e9e {number}") for number in range(3)]
    text = jsonl(rows).decode()
    saved = (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode("utf-16"),
        b"\n" + text.replace("\n", "\n \n").encode(),
        text.rstrip().encode(),
    )
    with serve(parrot()) as server:
        for content in saved:
            batch = ended(server.client, submit(server.client, content))
            assert (batch.status, batch.error_file_id) == ("completed", None)
            assert texts(server.client, batch) == echoes(rows)


@pytest.mark.slow
def test_malformed_rows_fail_a_batch_at_once_and_each_is_named(serve):
    good = row(0, model="polly")
    causes = {
        b"{tide": "JSON",
        b"[]": "object",
        b'{"custom_id": "\xff"}': "UTF-8",
        json.dumps(good).encode(): "same custom_id",
        jsonl([good | {"custom_id": 7}]): "custom_id must be a string",
        jsonl([row(1) | {"url": TEXT}]): f"url must be one of {CHAT}",
        jsonl([row(2) | {"method": "GET"}]): "method must be POST",
        jsonl([row(3, stream=True)]): "cannot be streamed",
        jsonl([row(4, model="gpt-4")]): "'gpt-4' does not exist",
        jsonl([row(5)]): "body.model",
    }
    content = jsonl([good]) + b"\n".join(line.strip() for line in causes)
    with serve(parrot() + parrot(name="other") + "[limits]\nbatch_rows = 20\n") as server:
        client = server.client
        batch = submit(client, content)
        assert (batch.status, batch.output_file_id) == ("failed", None)
        assert client.batches.retrieve(batch.id) == batch
        assert [error.line for error in batch.errors.data] == list(range(2, 2 + len(causes)))
        for error, cause in zip(batch.errors.data, causes.values(), strict=True):
            assert cause in error.message

        too_many = jsonl(row(number, model="polly") for number in range(21))
        whole_files = {
            b"\r\n" * 200: "empty_file",
            b"\r\n" * 201: "too_many_rows",
            too_many: "too_many_rows",
            b"\xff\xfe\x00": "invalid_file",
        }
        for content, code in whole_files.items():
            assert [error.code for error in submit(client, content).errors.data] == [code]


@pytest.mark.slow
def test_a_field_that_cannot_be_honoured_is_refused(serve):
    with serve(parrot()) as server:
        done = ended(server.client, submit(server.client, [row(0)]))
        body = {"input_file_id": done.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
        refused = {
            "endpoint": "/v1/images/generations",
            "completion_window": "1h",
            "input_file_id": done.output_file_id,
            "metadata": {str(number): "" for number in range(17)},
            "output_expires_after": {"anchor": "created_at", "seconds": 1},
        }
        for name, value in refused.items():
            assert server.refusal("/v1/batches", **body | {name: value})["param"].startswith(name)
        assert (
            server.send("/v1/batches", **body, colour=1).headers["x-tidemill-ignored"] == "colour"
        )
        with pytest.raises(openai.ConflictError, match="completed cannot be cancelled"):
            server.client.batches.cancel(done.id)


@pytest.mark.slow
def test_a_key_sees_only_its_own_files_batches_and_responses(serve):
    rows = [{"custom_id": "a", "url": "/v1/responses", "body": {"input": "tide"}}]
    with serve(parrot() + KEYS) as server:
        ann, bob = (server.client.with_options(api_key=key) for key in ("ann", "bob"))
        batch = ended(ann, submit(ann, rows, "/v1/responses"))
        [result] = results(ann, batch.output_file_id)
        response_id = result["response"]["body"]["id"]
        assert ann.responses.retrieve(response_id).output_text == "tide "

        def run(file_id):
            bob.batches.create(input_file_id=file_id, endpoint=CHAT, completion_window="24h")

        of_files = (bob.files.retrieve, bob.files.content, bob.files.delete, run)
        calls = {
            batch.id: (bob.batches.retrieve, bob.batches.cancel),
            batch.input_file_id: of_files,
            batch.output_file_id: of_files,
            response_id: (bob.responses.retrieve,),
        }
        for name, each in calls.items():
            for call in each:
                with pytest.raises(openai.NotFoundError):
                    call(name)
        assert (list(bob.files.list()), list(bob.batches.list())) == ([], [])
        assert len(list(ann.files.list())) == 2
        assert {server.status("/v1/files"), server.status("/v1/batches")} == {401}


@pytest.mark.slow
def test_a_cancelled_batch_keeps_its_replies_and_lets_the_next_one_start(serve, tmp_path):
    with serve(parrot(0.01) + KEYS) as server:
        ann, bob = (server.client.with_options(api_key=key) for key in ("ann", "bob"))
        first, second, third = (submit(ann, rows) for rows in (STUCK, [row(4)], [row(5)]))
        wait_until(lambda: answered(ann, first) == 2)
        assert ended(bob, submit(bob, [row(0)])).status == "completed"

        ann.batches.cancel(second.id)
        second = ended(ann, second)
        assert (second.status, second.output_file_id) == ("cancelled", None)
        assert error_codes(ann, second) == [("row-4", "batch_cancelled")]
        assert answered(ann, third) == 0

        # A batch outlives the deletion of its input.
        ann.files.delete(first.input_file_id)
        assert ann.batches.cancel(first.id).status == "cancelling"
        first = ended(ann, first)
        assert ann.batches.cancel(first.id).status == "cancelled"
        assert texts(ann, first) == echoes(STUCK[:2])
        assert error_codes(ann, first) == [(f"row-{n}", "batch_cancelled") for n in (2, 3)]
        assert ended(ann, third).status == "completed"
        wait_until(lambda: not (tmp_path / "state/batches/files" / first.input_file_id).exists())


@pytest.mark.slow
def test_a_batch_expires_after_a_day_and_is_gone_after_a_month(serve, tmp_path, monkeypatch):
    with serve(parrot(0.01)) as server:
        client = server.client
        batch = submit(client, STUCK)
        wait_until(lambda: answered(client, batch) == 2)
        move_clock(monkeypatch, DAY)
        batch = ended(client, batch)
        assert batch.status == "expired"
        assert texts(client, batch) == echoes(STUCK[:2])
        assert error_codes(client, batch) == [(f"row-{n}", "batch_expired") for n in (2, 3)]
        move_clock(monkeypatch, 31 * DAY + 1)
        assert (list(client.files.list()), list(client.batches.list())) == ([], [])
    with serve(parrot()):
        wait_until(lambda: not list((tmp_path / "state/batches").glob("*/*")))


@pytest.mark.slow
def test_replies_that_outgrow_the_quota_fail_the_batch_and_are_kept(serve):
    rows = [row(number) for number in range(200)]
    with serve(parrot(), "file_total_bytes = 150000") as server:
        client = server.client
        batch = ended(client, submit(client, rows))
        assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_quota_exceeded")
        kept = batch.request_counts.completed
        assert 0 < kept < 200
        assert texts(client, batch) == echoes(rows[:kept])
        assert error_codes(client, batch) == [(e["custom_id"], "batch_failed") for e in rows[kept:]]
        assert sum(file.bytes for file in client.files.list()) <= 150_000


@pytest.mark.slow
def test_another_keys_upload_does_not_fail_a_running_batch(serve):
    rows = [row(0, "tide " * 200), row(1), row(2)]
    with serve(parrot(0.01) + KEYS, "file_total_bytes = 1000000") as server:
        ann, bob = (server.client.with_options(api_key=key) for key in ("ann", "bob"))
        upload(ann, bytes(450_000))
        batch = submit(ann, rows)
        # Now ann's share is less than she holds.
        upload(bob, bytes(250_000))
        assert answered(ann, batch) == 0
        assert texts(ann, ended(ann, batch)) == echoes(rows)


@pytest.mark.slow
def test_a_key_has_a_limit_of_unfinished_batches(serve):
    with serve(parrot(0.01)) as server:
        first, *_ = [submit(server.client, [row(0, "tide " * 5000)]) for _ in range(64)]
        with pytest.raises(openai.RateLimitError, match="64 unfinished batches"):
            submit(server.client, [row(0)])
        ended(server.client, server.client.batches.cancel(first.id))
        assert submit(server.client, [row(0)]).status == "in_progress"


@pytest.mark.slow
def test_the_manuals_example_runs(quick, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs/commands.md").read_text()
    example = manual.partition("## Batches over HTTP")[2].split("```")[1].removeprefix("python")
    example = example.replace("http://localhost:8000", quick.url).replace("sleep(5)", "sleep(0.1)")
    monkeypatch.chdir(tmp_path)
    Path("requests.jsonl").write_bytes(jsonl([row(0, max_tokens=3)]))
    names = {}
    exec(example, names)
    names["client"].close()
    assert json.loads(Path("replies.jsonl").read_text())["response"]["status_code"] == 200
