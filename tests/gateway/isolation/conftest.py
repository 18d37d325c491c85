import pytest

BACKEND = """
[[backends]]
model = "{model}"
served_model_name = "m"
kv_cache_memory = "64MiB"
grammar_seconds = 20
"""
FRUGAL = "".join(
    f'[[keys]]\nkey = "frugal-{name}"\ntokens_per_minute = 100\n'
    for name in ("prompt", "batch", "tokenize", "ocr")
)
CONFIG = f"""
[server]
session_total_bytes = 4000000

[limits]
request_memory = 600000000

[[keys]]
key = "a"

[[keys]]
key = "b"

[[keys]]
key = "narrow"
max_concurrency = 1

{FRUGAL}
"""


@pytest.fixture(scope="session")
def shared(tiny_chat, tmp_path_factory):
    """Several keys, and a model with two replicas beside one with a single one. Call it with a
    key, and it asks the single one unless told otherwise."""
    # Not at the top: the GPU tests load this file where the server's packages are missing.
    from tests.support.server import Server

    config = tmp_path_factory.mktemp("shared") / "tidemill.toml"
    backend = BACKEND.format(model=tiny_chat)
    config.write_text(CONFIG + backend + 2 * backend.replace('"m"', '"pair"'))
    with Server("--config", config, "--open-metrics") as running:
        while_loading = running.server_errors()
        yield lambda key, model="m": running.asking(model, key)
        assert running.server_errors() == while_loading
        assert "Traceback" not in running.log
