import contextlib

import pytest

REPLICA = """
[server]
open_metrics = true
session_db = "{folder}/{name}.db"
state_dir = "{folder}/{name}"
allowed_hosts = ["llm.example.com"]

[[backends]]
name = "{name}"
model = "{model}"
threads = 1
kv_cache_memory = "64MiB"

[[backends]]
name = "{name}"
kind = "parrot"
model = "polly"
pause = 0.25
"""


class Replicas(dict):
    """Two servers by name. Each has a real model, and a slow parrot whose streams stay open."""

    def __init__(self, folder, model, stack):
        from tests.support.plugin import install_parrot

        self._folder, self._stack, self._environment = folder, stack, install_parrot(folder)
        for name in ("left", "right"):
            text = REPLICA.format(folder=folder, name=name, model=model)
            (folder / f"{name}.toml").write_text(text)
            self.start(name)

    @property
    def ports(self):
        return [server.port for server in self.values()]

    def start(self, name):
        from tests.support.server import Server

        port = self[name].port if name in self else None
        server = Server("--config", self._folder / f"{name}.toml", env=self._environment, port=port)
        self[name] = self._stack.enter_context(server)


@pytest.fixture(scope="module")
def replicas(tiny_chat, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Replicas(tmp_path_factory.mktemp("replicas"), tiny_chat, stack)
