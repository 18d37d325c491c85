import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from tests.support.batches import (
    answered,
    echoes,
    ended,
    error_codes,
    parrot,
    results,
    row,
    submit,
    texts,
)
from tests.support.models import QUICK
from tests.support.plugin import install_parrot
from tests.support.server import CHAT, Server, run_tidemill, wait_until

pytestmark = pytest.mark.slow

STUCK = [row(0), row(1, "tide " * 20_000), row(2)]


def replies_made(server):
    return server.metric("tidemill_http_responses_total", route=CHAT, status="200")


def test_a_batch_that_is_killed_and_shut_down_equals_one_that_is_not(tiny_chat, tmp_path):
    rows = [row(number, seed=number, max_tokens=1 + number % 40) for number in range(400)]
    arguments = (tiny_chat, "--max-num-seqs", 4, "--state-dir", tmp_path)
    with Server(*arguments) as server:
        whole = texts(server.client, ended(server.client, submit(server.client, rows)))
        batch = submit(server.client, rows)
        wait_until(lambda: answered(server.client, batch) >= 50)
        server.process.kill()
    # As if it had died in the middle of a line, and of an upload.
    with (tmp_path / "batches/work" / batch.id / "replies.jsonl").open("ab") as replies:
        replies.write(b'{"id":"batch_req_12')
    (tmp_path / "batches/work/file-torn").mkdir()
    (tmp_path / "batches/files/file-orphan").touch()

    with Server(*arguments) as server:
        wait_until(lambda: answered(server.client, batch) >= 150)
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log

    with Server(*arguments) as server:
        batch = ended(server.client, batch)
        assert 0 < replies_made(server) <= 250
        assert (batch.status, batch.error_file_id) == ("completed", None)
        assert batch.request_counts.completed == 400
        assert texts(server.client, batch) == whole
        assert [name for name, _ in whole] == [each["custom_id"] for each in rows]
        listed = {file.id for file in server.client.files.list()}
    assert {path.name for path in (tmp_path / "batches").glob("*/*")} == listed


def test_two_servers_share_a_store_and_one_takes_over_from_the_other(tmp_path):
    (config := tmp_path / "c.toml").write_text(parrot(0.02))
    arguments = ("--config", config, "--state-dir", tmp_path / "state")
    env = install_parrot(tmp_path)
    rows = [row(number, f"{number}" + " tide" * 30) for number in range(600)]
    with Server(*arguments, env=env) as first, Server(*arguments, env=env) as second:
        stuck = submit(first.client, STUCK)
        wait_until(lambda: answered(second.client, stuck) == 1)
        second.client.batches.cancel(stuck.id)
        assert texts(second.client, ended(second.client, stuck)) == echoes(STUCK[:1])

        batch = submit(first.client, rows)
        wait_until(lambda: answered(second.client, batch) >= 200)
        assert batch.id not in second.log
        first.process.kill()
        batch = ended(second.client, batch)
        assert 0 < replies_made(second) <= 400
        assert (texts(second.client, batch), batch.error_file_id) == (echoes(rows), None)


def test_a_batch_waits_for_a_server_with_its_key_and_its_model(serve):
    def key(name):
        return f'[[keys]]\nkey = "{name}"\n'

    with serve(parrot(0.01) + key("none")) as server:
        batch = submit(server.client, STUCK)
        wait_until(lambda: answered(server.client, batch) == 1)
    with (
        serve(parrot() + key("other")) as without_key,
        serve(parrot(name="other") + key("none")) as without_model,
    ):
        # Each has looked at the store by the time that it has run a batch of its own.
        for client in (without_key.client.with_options(api_key="other"), without_model.client):
            assert ended(client, submit(client, [row(0)])).status == "completed"
        assert answered(without_model.client, batch) == 1
        with serve(parrot() + key("none")) as server:
            assert texts(server.client, ended(server.client, batch)) == echoes(STUCK)


def test_a_batch_does_not_mix_the_replies_of_two_models(serve, quick_backend):
    rows = [row(0, max_tokens=1), *(row(number, max_tokens=500) for number in range(1, 50))]
    with serve(quick_backend(QUICK, "max_num_seqs = 1")) as server:
        batch = submit(server.client, rows)
        wait_until(lambda: answered(server.client, batch))
    with serve(quick_backend(QUICK, "max_num_seqs = 1\nmax_model_len = 1024")) as server:
        batch = ended(server.client, batch)
        [error] = batch.errors.data
        assert (batch.status, error.code) == ("failed", "model_changed")
        assert "max_model_len" in error.message
        kept = [name for name, _ in texts(server.client, batch)]
        failed = [name for name, _ in error_codes(server.client, batch)]
        assert kept + failed == [each["custom_id"] for each in rows]


def test_a_batch_whose_input_is_lost_ends_with_the_replies_that_it_has(serve, tmp_path):
    with serve(parrot(0.01)) as server:
        batch = submit(server.client, STUCK)
        wait_until(lambda: answered(server.client, batch) == 1)
    (tmp_path / "state/batches/files" / batch.input_file_id).unlink()
    with serve(parrot()) as server:
        batch = ended(server.client, batch)
        assert (batch.status, batch.errors.data[0].code) == ("failed", "server_error")
        assert texts(server.client, batch) == echoes(STUCK[:1])


def test_a_store_of_version_1_opens_whole_and_its_batch_goes_on(serve, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("store_1"), tmp_path / "state/batches")
    with contextlib.closing(sqlite3.connect(folder / "index.db")) as database:
        database.executescript((folder / "index.sql").read_text())
    with serve(parrot()) as server:
        client = server.client
        second, first = client.batches.list()
        assert (first.metadata, texts(client, first)) == ({"run": "first"}, [("row-0", "ebb ")])
        second = ended(client, second)
        assert texts(client, second) == [("row-1", "flow "), ("row-2", "slack water at noon ")]
        assert replies_made(server) == 1


def test_a_reload_stops_a_batch_without_its_key_and_fails_one_with_another_model(
    tiny_chat, tmp_path
):
    def configure(key, context):
        backend = f'[[backends]]\nmodel = "{tiny_chat}"\nmax_num_seqs = 2\n'
        config.write_text(f'{backend}max_model_len = {context}\n[[keys]]\nkey = "{key}"\n')

    config = tmp_path / "c.toml"
    configure("none", 512)
    rows = [row(number, max_tokens=20) for number in range(5000)]
    with Server("--config", config, "--state-dir", tmp_path) as server:
        batch = submit(server.client, rows)
        wait_until(lambda: answered(server.client, batch))
        configure("other", 512)
        server.reload()
        wait_until(lambda: f"{batch.id} waits for a server" in server.log)

        configure("none", 512)
        server.reload()
        earlier = answered(server.client, batch)
        wait_until(lambda: answered(server.client, batch) > earlier)

        configure("none", 256)
        server.reload()
        batch = ended(server.client, batch)
        assert (batch.status, batch.errors.data[0].code) == ("failed", "model_changed")
        kept = results(server.client, batch.output_file_id)
        assert {each["tidemill"]["context_length"] for each in kept} == {512}
        unanswered = [(each["custom_id"], "batch_failed") for each in rows[len(kept) :]]
        assert error_codes(server.client, batch) == unanswered


def test_the_downloaded_replies_verify_after_live_traffic_and_a_crash(smol, tmp_path):
    rows = [row(number, "Name some boats.", max_tokens=30, ignore_eos=True) for number in range(24)]
    rows.append(row("hot", temperature=-1))
    arguments = (smol, "--max-num-seqs", 4, "--state-dir", tmp_path)
    with Server(*arguments) as server:
        batch = submit(server.client, rows)
        wait_until(lambda: answered(server.client, batch))
        server.complete(max_tokens=2)
        server.process.kill()
    requests = tmp_path / "in.jsonl"
    replies = tmp_path / "out.jsonl"
    with Server(*arguments) as server:
        batch = ended(server.client, batch)
        assert 0 < replies_made(server) < 24
        server.client.files.content(batch.input_file_id).write_to_file(requests)
        files = (batch.output_file_id, batch.error_file_id)
        replies.write_bytes(b"".join(server.client.files.content(each).read() for each in files))
        # No row has a seed, so only their receipts can bring these back.
        assert len({text for _, text in texts(server.client, batch)}) > 1
    done = run_tidemill("verify", "replies", smol, "--requests", requests, "--replies", replies)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("passed over: 1.\n24 true, 0 false, 0 not checked.\n")
