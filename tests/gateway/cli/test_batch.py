import json
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from backends.contract.errors import StartupError
from gateway.batches.output import failure_of, opened_output, result_of
from gateway.batches.rows import read_rows
from gateway.cli.batch.job import run_job
from gateway.config.loading import load_config
from gateway.config.schema import Limits
from tests.support.encoders import write_model
from tests.support.pdfs import pdf_of, pdf_part
from tests.support.pictures import user
from tests.support.server import CHAT, TEXT, TIDEMILL, run_tidemill, wait_until
from tests.support.variants import tune


def row(number, **changes):
    numbers = random.Random(number)
    messages = [{"role": "user", "content": "mar\u00e9e \u2028" * numbers.randint(1, 30)}]
    body = {"messages": messages, "seed": number, "max_tokens": numbers.randint(1, 40)}
    whole = {"custom_id": f"row-{number}", "method": "POST", "url": CHAT, "body": body}
    return json.dumps(whole | changes, ensure_ascii=False)


def rows_of(folder, content, job="job", **limits):
    (path := folder / "rows.jsonl").write_bytes(content)
    return list(read_rows(path, job, [CHAT], Limits(**limits)))


def replies(path):
    """Without what tells of the run."""
    found = [json.loads(line) for line in path.read_bytes().splitlines()]
    for body in (each["response"]["body"] for each in found if not each["error"]):
        del body["id"], body["created"], body["usage"]["prompt_tokens_details"]
    return found


@pytest.mark.slow
def test_a_job_that_is_interrupted_and_killed_equals_one_that_is_not(tiny_chat, tmp_path):
    count = 300
    (source := tmp_path / "in.jsonl").write_text("".join(f"{row(n)}\n" for n in range(count)))
    whole, broken = tmp_path / "whole.jsonl", tmp_path / "broken.jsonl"
    arguments = ["run-batch", tiny_chat, "--max-num-seqs", "4", "-i", source, "-o"]
    assert f"{count}/{count}" in run_tidemill(*arguments, whole).stderr
    broken.touch()
    for least, how in ((30, signal.SIGKILL), (100, signal.SIGINT), (170, signal.SIGKILL)):
        with subprocess.Popen([TIDEMILL, *arguments, broken]) as job:
            wait_until(lambda least=least: broken.read_bytes().count(b"\n") >= least, 200)
            job.send_signal(how)
        assert job.returncode == (130 if how == signal.SIGINT else -how)
        assert broken.read_bytes().count(b"\n") < count
    assert run_tidemill(*arguments, broken).returncode == 0
    assert replies(broken) == replies(whole)
    assert [each["custom_id"] for each in replies(whole)] == [f"row-{n}" for n in range(count)]


def test_good_rows_get_the_servers_replies_and_bad_ones_error_rows(
    tiny_chat, tiny_server, tmp_path
):
    lines = [row(0), "{oops", row(1, body={"messages": []}), row(2, url=TEXT, body={"prompt": "a"})]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    done = run_tidemill("run-batch", "-m", tiny_chat, "-i", source, "-o", tmp_path / "out.jsonl")
    assert "has 4 rows, 2 of them errors" in done.stderr
    assert done.returncode == 3
    good, broken, refused, text = replies(tmp_path / "out.jsonl")
    served = tiny_server("plain").post(CHAT, **json.loads(lines[0])["body"])
    assert good["response"]["body"]["choices"] == served["choices"]
    assert (broken["custom_id"], broken["response"], broken["error"]["line"]) == (None, None, 2)
    assert (refused["custom_id"], refused["response"]["status_code"]) == ("row-1", 400)
    assert text["response"]["body"]["object"] == "text_completion"


def write_rows(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def run(model, source, target, *, retries=False, **settings):
    """In this process, which saves the seconds of a start."""
    settings = {"model": str(model), "kv_cache_memory": "32MiB", "max_model_len": 500} | settings
    return run_job(load_config(settings, {}), source, target, retries=retries)


@pytest.mark.slow
def test_rows_may_ask_questions_or_classify(tiny_chat, tmp_path):
    write_model(folder := tmp_path / "classifier", AutoModelForSequenceClassification, "bert")
    asked = {"state": "Ebb.", "questions": {"low": {"type": "noul", "instructions": "Is it low?"}}}
    predicates = {
        "input": "Ebb.",
        "questions": [{"type": "predicate", "instructions": "Is it low?"}],
    }

    def bodies(model, *requests, **settings):
        lines = [row(n, url=url, body=body) for n, (url, body) in enumerate(requests)]
        target = tmp_path / f"{model.name}.jsonl"
        run(model, write_rows(tmp_path / "in.jsonl", lines), target, **settings)
        return [json.loads(line)["response"]["body"] for line in target.read_text().splitlines()]

    named, listed = bodies(tiny_chat, ("/v1/systemone", asked), ("/v1/decisions", predicates))
    assert 0 < named["answers"]["low"]["noul"] == listed["answers"][0]["probability"] < 1
    files = "--requests", tmp_path / "in.jsonl", "--replies", tmp_path / f"{tiny_chat.name}.jsonl"
    verified = run_tidemill("verify", "replies", tiny_chat, "--max-model-len", 500, *files)
    assert verified.returncode == 0, verified.stdout + verified.stderr
    requests = [(url, {"input": [5, 6]}) for url in ("/classify", "/pooling")]
    classified, pooled = bodies(folder, *requests, skip_tokenizer_init=True)
    assert classified["data"][0]["probs"] == pooled["data"][0]["data"]
    assert sum(classified["data"][0]["probs"]) == pytest.approx(1)


def keep_rows(path, count):
    kept = b"".join(path.read_bytes().splitlines(keepends=True)[:count])
    path.write_bytes(kept)
    return kept


@pytest.mark.slow
def test_a_job_does_not_go_on_with_another_model_of_the_same_name(tiny_chat, tmp_path):
    model = shutil.copytree(tiny_chat, tmp_path / "model")
    source = write_rows(tmp_path / "in.jsonl", map(row, range(3)))
    run(model, source, target := tmp_path / "out.jsonl")
    whole = replies(target)
    keep_rows(target, 1)
    assert run(model, source, target, max_num_seqs=2).rows == 3
    assert replies(target) == whole
    with pytest.raises(StartupError, match="a context length of 500"):
        run(model, source, target, max_model_len=400)
    kept = keep_rows(target, 1)
    tune(model)
    with pytest.raises(StartupError, match="other weights"):
        run(model, source, target)
    assert target.read_bytes() == kept


def test_a_job_stores_no_response(tiny_chat, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    line = row(0, url="/v1/responses", body={"input": "Ebb.", "max_output_tokens": 2})
    run(tiny_chat, write_rows(tmp_path / "in.jsonl", [line]), tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["store"] is False
    assert not list(tmp_path.rglob("responses.db"))


@pytest.mark.slow
def test_a_row_with_a_pdf_gets_the_reply_of_its_text(tiny_chat, tmp_path):
    text = "[Start of the file tides.pdf]\n[Page 1]\nEbb\n[End of the file tides.pdf]"
    lines = [
        row(number, body={"messages": [user(part)], "seed": 1, "max_tokens": 5, "logprobs": True})
        for number, part in enumerate([pdf_part(pdf_of("Ebb")), text])
    ]
    run(tiny_chat, write_rows(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl")
    of_pdf, of_text = (each["response"]["body"] for each in replies(tmp_path / "out.jsonl"))
    assert of_pdf["choices"] == of_text["choices"]


@pytest.mark.slow
def test_failed_rows_are_retried_in_their_places(tiny_chat, tmp_path):
    bad = row(1, body={"messages": []})
    source = write_rows(tmp_path / "in.jsonl", [row(0), bad, row(2), "{oops"])
    target = tmp_path / "out.jsonl"
    assert run(tiny_chat, source, target).errors == 2
    target.chmod(0o600)
    before = target.read_bytes().splitlines()
    write_rows(source, [row(0), row(1), row(2), "{oops", row(4)])
    with pytest.raises(StartupError, match="row 2 of"):
        run(tiny_chat, source, target)
    tally = run(tiny_chat, source, target, retries=True)
    assert (tally.rows, tally.errors) == (5, 1)
    after = target.read_bytes().splitlines()
    assert (after[0], after[2]) == (before[0], before[2])
    run(tiny_chat, source, fresh := tmp_path / "fresh.jsonl")
    assert replies(target) == replies(fresh)
    assert (target.stat().st_mode & 0o777, list(tmp_path.glob(".*.part"))) == (0o600, [])


@pytest.mark.parametrize(("fault", "errors"), [(StartupError, 1), (OSError, 2)])
def test_a_retry_that_breaks_off_loses_no_row(tmp_path, fault, errors):
    rows, path = rows_of(tmp_path, f"{row(0)}\n{row(1)}".encode()), tmp_path / "out.jsonl"

    def retry_one():
        with opened_output(path) as output:
            for each in rows:
                output.write(failure_of(each, "none", "none"))
            with output.replacing_failures() as replace_next:
                replace_next(result_of(rows[0], 200, {}, None, None))
                raise fault("stopped")

    with pytest.raises(StartupError):
        retry_one()
    with opened_output(path) as output:
        output.catch_up(iter(rows))
    assert (output.tally.rows, output.tally.errors) == (2, errors)


def test_a_job_goes_on_from_an_output_of_version_1(tiny_chat, tmp_path, monkeypatch, caplog):
    """Release 0.1.0 wrote the file, for a model in the folder `model`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").symlink_to(tiny_chat)
    source = write_rows(tmp_path / "in.jsonl", [row(0), "{oops", row(2)])
    earlier = (Path(__file__).parent / "batch_output_1.jsonl").read_bytes()
    (target := tmp_path / "out.jsonl").write_bytes(earlier)
    tally = run("model", source, target)
    assert (tally.rows, tally.errors) == (3, 1)
    assert target.read_bytes().startswith(earlier)
    assert "do not say what made them" in caplog.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[]", "object"),
        (row(0), "same custom_id"),
        (row(1, custom_id=1), "custom_id must be"),
        (row(1, url="/health"), "url must be"),
        (row(1, method="GET"), "method must be"),
        (row(1, seed=1), "go in body"),
        (row(1, body={"stream": True}), "streamed"),
        (row(1, body={"prompt": "a" * 5000}), "longer than the limit"),
    ],
    ids=range(8),
)
def test_a_bad_row_does_not_spoil_the_next(tmp_path, line, cause):
    content = "\n".join([row(0), line, row(2)]).encode()
    first, bad, last = rows_of(tmp_path, content, body_bytes=2000)
    assert cause in bad.fault
    assert (first.fault, last.fault, last.custom_id, last.line) == (None, None, "row-2", 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read_like_a_clean_one(tmp_path, encoding):
    clean = rows_of(tmp_path, f"{row(0)}\n{row(1)}\n".encode())
    saved = rows_of(tmp_path, f"{row(0)}\r\n\r\n{row(1)}\r\n \r\n".encode(encoding))
    assert [(each.id, each.body) for each in saved] == [(each.id, each.body) for each in clean]


def test_a_job_goes_on_from_any_byte_and_only_the_same_job(tmp_path):
    content, path = f"{row(0)}\n{row(1)}".encode(), tmp_path / "out.jsonl"

    def finish(rows):
        with opened_output(path) as output:
            output.catch_up(left := iter(rows))
            for each in left:
                output.write(failure_of(each, "none", "none"))
        return path.read_bytes()

    whole = finish(rows := rows_of(tmp_path, content))
    for end in range(len(whole) + 1):
        path.write_bytes(whole[:end])
        assert finish(rows) == whole
    for other in (rows[:1], rows[::-1], rows_of(tmp_path, content, job="another model")):
        with pytest.raises(StartupError, match="not this model's reply"):
            finish(other)
    assert path.read_bytes() == whole
    with opened_output(path), pytest.raises(StartupError, match="another job is writing"):
        finish(rows)
