import contextlib
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gateway.config.schema import ServerOptions
from gateway.serving.response_rows import NoRoomError, ParentGoneError, ResponseRows, Turn
from gateway.serving.seal import Seal
from tests.support.dialects import ignored, named_events
from tests.support.plugin import install_parrot
from tests.support.server import Server

PATH = "/v1/responses"
DAY = 86400


def bytes_in(folder):
    return b"".join(each.read_bytes() for each in folder.rglob("*") if each.is_file())


@pytest.fixture
def rows(tmp_path):
    with contextlib.closing(ResponseRows(tmp_path / "r.db", 30 * DAY)) as opened:
        yield opened


def add(rows, name, parent=None, *, client_id="a", size=1000, room=10**6, rivals=()):
    turn = Turn(f"<{name}>".encode().ljust(size), b"{}")
    rows.add(client_id, name, parent, turn, room=room, rivals=rivals)


def test_a_text_leaves_the_files_with_the_last_response_that_continues_it(rows, tmp_path):
    add(rows, "first", size=50_000)
    add(rows, "second", "first")
    assert rows.delete("a", "first")
    assert (rows.find("a", "first"), rows.conversation("a", "first")) == (None, [])
    assert len(rows.conversation("a", "second")) == 2
    assert rows.delete("a", "second")
    assert b"<first>" not in bytes_in(tmp_path)
    assert b"<second>" not in bytes_in(tmp_path)
    with pytest.raises(ParentGoneError):
        add(rows, "third", "second")


def test_a_response_expires_but_a_conversation_that_goes_on_does_not(rows, tmp_path, monkeypatch):
    def after(days):
        monkeypatch.setattr(time, "time", lambda: start + days * DAY)
        rows.expire()

    start = time.time()
    add(rows, "lone")
    add(rows, "first")
    after(29)
    assert rows.find("a", "lone")
    add(rows, "second", "first")
    after(31)
    assert (rows.find("a", "first"), len(rows.conversation("a", "second"))) == (None, 2)
    assert b"<lone>" not in bytes_in(tmp_path)


def test_only_a_keys_own_oldest_responses_make_way(rows):
    limits = {"room": 10_000, "rivals": ["b"]}
    add(rows, "theirs", client_id="b", room=10_000, rivals=["a"])
    for number in range(9):
        add(rows, str(number), **limits)
    with pytest.raises(NoRoomError):
        add(rows, "huge", size=9000, **limits)
    assert [number for number in range(9) if rows.find("a", str(number))] == [7, 8]
    assert rows.find("b", "theirs")


def test_the_responses_of_a_key_that_is_gone_make_way(rows):
    for number in range(6):
        add(rows, str(number), client_id="gone", room=10_000)
    add(rows, "new", room=10_000)
    assert rows.find("a", "new")
    assert [number for number in range(6) if rows.find("gone", str(number))] == [1, 2, 3, 4, 5]


def test_a_response_is_kept_as_long_as_its_own_server_said(rows, tmp_path, monkeypatch):
    add(rows, "kept")
    later = time.time() + 2 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    with contextlib.closing(ResponseRows(tmp_path / "r.db", DAY)) as forgetful:
        forgetful.expire()
    assert rows.find("a", "kept")


def test_servers_may_delete_at_the_same_moment(tmp_path):
    def add_and_delete(server):
        with contextlib.closing(ResponseRows(tmp_path / "r.db", DAY)) as own:
            for number in range(40):
                add(own, f"{server}-{number}")
                assert own.delete("a", f"{server}-{number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_and_delete, range(4)))


def test_servers_may_start_at_the_same_moment(tmp_path):
    def start(number):
        with contextlib.closing(ResponseRows(tmp_path / "r.db", DAY)) as own:
            add(own, str(number))
        return Seal(ServerOptions(state_dir=str(tmp_path))).seal("Hm.")

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(start, range(8)))) == 1


def test_only_the_same_secret_opens_a_seal(tmp_path):
    one, twin, stranger = (Seal(ServerOptions(thought_secret=each * 32)) for each in "aab")
    sealed = one.seal("Hm, é.")
    assert (twin.unseal(sealed), stranger.unseal(sealed)) == ("Hm, é.", None)
    assert one.unseal(one.seal("")) == ""
    assert [one.unseal(each) for each in ("é", "AAAA", "tidemill:SG0u")] == [None] * 3


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    config = tmp_path_factory.mktemp("parrot") / "c.toml"
    config.write_text('[[backends]]\nkind = "parrot"\nmodel = "polly"\n')
    env = install_parrot(config.parent)
    return lambda *flags, **more: Server("--config", config, *flags, env=env | more)


def test_two_servers_share_the_default_store_and_keep_each_turn_once(start, tmp_path):
    defaults = {"XDG_STATE_HOME": str(tmp_path), "TIDEMILL_SESSION_KEEP_SECONDS": "0"}
    with start(**defaults) as one, start(**defaults) as other:
        made = [one.post(PATH, input="a", instructions="Ebb."), one.post(PATH, input="The flood.")]
        for server in (other, one, other):
            made.append(server.post(PATH, input="Go on.", previous_response_id=made[-1]["id"]))
        assert other.http.get(f"{PATH}/{made[0]['id']}").json() == made[0]
        assert other.http.delete(f"{PATH}/{made[0]['id']}").is_success
        folder = tmp_path / "tidemill"
        assert b"Ebb." not in bytes_in(folder)
        assert bytes_in(folder).count(b'"content":"The flood."') == 1
        modes = {stat.S_IMODE(each.stat().st_mode) & 0o077 for each in [folder, *folder.iterdir()]}
        assert modes == {0}


@pytest.mark.parametrize("flags", [["--no-store-responses"], ["--state-dir", "/dev/null/state"]])
def test_with_no_store_replies_say_so(start, flags):
    with start(*flags) as server:
        reply = server.send(PATH, input="tide", stream=True)
        first, *_, last = named_events(reply)
        assert (first["response"]["store"], last["response"]["store"]) == (False, False)
        assert ignored(reply) == {"store"}
        server.refusal(PATH, 404, input="a", previous_response_id=last["response"]["id"])


def test_a_failed_write_is_owned_up_to_and_later_ones_work(start, tmp_path):
    def fail_on(event):
        database.execute(
            f"CREATE TRIGGER failing BEFORE {event} ON responses "
            "BEGIN SELECT RAISE(ABORT, 'disk I/O error'); END"
        )

    with (
        start("--state-dir", tmp_path) as server,
        contextlib.closing(sqlite3.connect(tmp_path / "responses.db")) as database,
    ):
        fail_on("INSERT")
        assert server.post(PATH, input="tide")["store"] is False
        database.execute("DROP TRIGGER failing")
        kept = f"{PATH}/{server.post(PATH, input='tide')['id']}"
        fail_on("DELETE")
        assert (server.http.delete(kept).status_code, server.status(kept)) == (503, 200)
        database.execute("DROP TRIGGER failing")
        assert (server.http.delete(kept).status_code, server.status(kept)) == (200, 404)


def test_responses_move_out_of_a_stream_store_of_version_2(start, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "streams.db")) as database:
        database.executescript(Path(__file__).with_name("stream_store_2.sql").read_text())
        [[name]] = database.execute("SELECT reply_id FROM streams")
    flags = "--session-db", tmp_path / "streams.db", "--state-dir", tmp_path / "state"
    with start(*flags) as server:
        assert server.http.get(f"{PATH}/{name}").json()["output"][0]["content"][0]["text"] == "ebb "
        next_turn = server.post(PATH, input="flood", previous_response_id=name)
        assert next_turn["previous_response_id"] == name
        assert server.http.delete(f"{PATH}/{name}").is_success
    with start(*flags) as server:
        assert server.status(f"{PATH}/{name}") == 404


def test_health_names_no_path_without_a_key(start):
    with start("--api-key", "k", "--served-model-name", "/home/ann/model") as server:
        assert server.http.get("/health").json() == {"status": "ok"}
        with_key = server.http.get("/health", headers={"Authorization": "Bearer k"}).json()
        assert list(with_key["models"]) == ["/home/ann/model"]
