import json
import random
import signal
import subprocess

import pytest

from backends.contract.errors import StartupError
from gateway.cli.batch.output import failure_of, opened_output
from gateway.cli.batch.rows import read_rows
from gateway.config.schema import Limits
from tests.support.server import CHAT, TEXT, TIDEMILL, run_tidemill, wait_until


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
    good, broken, refused, text = replies(tmp_path / "out.jsonl")
    served = tiny_server("plain").post(CHAT, **json.loads(lines[0])["body"])
    assert good["response"]["body"]["choices"] == served["choices"]
    assert (broken["custom_id"], broken["response"], broken["error"]["line"]) == (None, None, 2)
    assert (refused["custom_id"], refused["response"]["status_code"]) == ("row-1", 400)
    assert text["response"]["body"]["object"] == "text_completion"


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
