import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.plugin import install_parrot
from tests.support.server import TEXT, Server, wait_until


def config(keys, *parrots, more=""):
    tables = [f'[[keys]]\nkey = "{key}"\n' for key in keys]
    tables += [f'[[backends]]\nkind = "parrot"\nmodel = "{n}"\npause = 0.05\n' for n in parrots]
    return "".join(tables) + more


@pytest.fixture(scope="module")
def reloading(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reloading")
    (path := folder / "c.toml").write_text(config(["old"], "polly"))

    def reload(text):
        """Returns what is logged."""
        path.write_text(text)
        return server.reload()

    with Server("--config", path, "--open-metrics", env=install_parrot(folder)) as server:
        yield server, reload


@pytest.fixture
def server(reloading):
    reloading[1](config(["old"], "polly", "kea"))
    return reloading[0]


@pytest.fixture
def reload(reloading):
    return reloading[1]


def status(server, model, key):
    return server.asking(model, key).send(TEXT, prompt="a").status_code


def test_keys_and_models_change_and_no_request_is_dropped(server, reload):
    with ThreadPoolExecutor(2) as pool:
        running = [
            pool.submit(server.asking(name, "old").complete, "a " * 40) for name in ("polly", "kea")
        ]
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        assert "Reloaded" in reload(config(["new"], "kaka", "kea"))
        asked = ("kaka", "new"), ("kea", "new"), ("polly", "new"), ("kea", "old")
        assert [status(server, *each) for each in asked] == [200, 200, 404, 401]
        assert [each.result()["text"] for each in running] == ["a " * 40] * 2
    wait_until(lambda: "Unloading polly" in server.log)
    assert "Unloading kea" not in server.log


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[backends]\n", "c.toml"),
        (config(["new", "new"], "kaka"), "the same key"),
        (config([], "polly"), "only a restart may open the server"),
    ],
)
def test_a_bad_file_is_logged_and_changes_nothing(server, reload, text, cause):
    logged = reload(text)
    assert "nothing has changed" in logged
    assert cause in logged
    asked = ("polly", "old"), ("kaka", "old"), ("polly", "new")
    assert [status(server, *each) for each in asked] == [200, 404, 401]


@pytest.mark.parametrize(
    ("more", "cause"),
    [("colour = 1", "colour"), ('[[backends]]\nmodel = "./absent"', "does not exist")],
)
def test_keys_change_though_the_backends_cannot(server, reload, more, cause):
    logged = reload(config(["new"], "kaka", more=more))
    asked = ("polly", "new"), ("kaka", "new"), ("polly", "old")
    assert [status(server, *each) for each in asked] == [200, 404, 401]
    assert "The backends are not reloaded" in logged
    assert cause in logged


def test_the_key_file_counts_though_the_config_is_broken(tmp_path):
    (tmp_path / "c.toml").write_text(config(["listed"], "polly"))
    (tmp_path / "keys").write_text("old\nkept\n")
    flags = "--config", tmp_path / "c.toml", "--api-key-file", tmp_path / "keys"
    with Server(*flags, env=install_parrot(tmp_path)) as server:
        (tmp_path / "c.toml").write_text(config(["listed"], "polly", more="name = two words"))
        (tmp_path / "keys").write_text("kept\nnew\n")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "but the key file is" in server.log)
        keys = "old", "kept", "new", "listed"
        assert [status(server, "polly", key) for key in keys] == [401, 200, 200, 200]


def test_keys_change_while_a_backend_loads(tmp_path):
    path = tmp_path / "c.toml"

    def write(key, gate):
        path.write_text(config([key], "polly", more=f'loads_when_present = "{tmp_path / gate}"'))

    def change_key(old, new, gate):
        write(new, gate)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: status(server, "polly", old) == 401)
        assert status(server, "polly", new) != 401

    write("first", "start")
    with Server("--config", path, env=install_parrot(tmp_path), wait=False) as server:
        wait_until(lambda: "Loading polly" in server.log)
        change_key("first", "second", "reload")
        (tmp_path / "start").touch()
        wait_until(lambda: server.log.count("Loading polly") == 2)
        change_key("second", "third", "reload")
        assert "Reloaded" not in server.log


def test_what_needs_a_restart_is_named(server, reload):
    reload(config(["old"], "polly", more="[limits]\nchoices = 2"))
    wait_until(lambda: "need a restart: choices" in server.log)
