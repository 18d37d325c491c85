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
        start = len(server.log)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "eloaded" in server.log[start:])
        return server.log[start:]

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
        (config(["new"], "kaka", more="colour = 1"), "colour"),
        (config(["new"], "kaka", more='[[backends]]\nmodel = "./absent"'), "does not exist"),
        (config([], "polly"), "only a restart may open the server"),
    ],
)
def test_a_bad_file_is_logged_and_changes_nothing(server, reload, text, cause):
    logged = reload(text)
    assert "nothing has changed" in logged
    assert cause in logged
    asked = ("polly", "old"), ("kaka", "old"), ("polly", "new")
    assert [status(server, *each) for each in asked] == [200, 404, 401]


def test_what_needs_a_restart_is_named(server, reload):
    reload(config(["old"], "polly", more="[limits]\nchoices = 2"))
    wait_until(lambda: "need a restart: choices" in server.log)
