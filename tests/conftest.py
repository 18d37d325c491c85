"""Imports wait until they are needed: the GPU tests run where little else is installed."""

import contextlib
import os
import signal
import tempfile

import pytest

from tests.support.models import (
    EMBEDDER,
    PINNED_SMOL,
    RERANKER,
    SMOL,
    SMOL_COMMIT,
    write_random_model,
)

with contextlib.suppress(ImportError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

IN_PROCESS_FOLDERS = ("tests/scheduler", "tests/backends/chat/parsing", "tests/backends/text")
TINY_BACKENDS = {
    "capped": "max_model_len = 2048\nmax_tokens_cap = 32\ngrammar_seconds = 0.5",
    "plain": "",
    "short": "max_model_len = 512",
    "unclamped": "max_model_len = 64\nclamp_max_tokens = false",
    "truncating": (
        'max_model_len = 512\ntruncation = "auto"\ntruncation_reserve = 100\ntruncation_margin = 12'
    ),
}


def pytest_addoption(parser, pluginmanager):
    """The GPU tests need no pytest-asyncio, but pytest would reject its settings as unknown."""
    if not pluginmanager.has_plugin("asyncio"):
        for name in ("asyncio_mode", "asyncio_default_fixture_loop_scope"):
            parser.addini(name, "unused without pytest-asyncio")


def pytest_configure(config):
    # Servers keep nothing in the user's own folder.
    state = tempfile.TemporaryDirectory(prefix="tidemill-state-")
    config.add_cleanup(state.cleanup)
    os.environ["XDG_STATE_HOME"] = state.name
    # A shell's background job ignores Ctrl-C, and so would the children that tests interrupt.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    folders = [config.rootpath / folder for folder in IN_PROCESS_FOLDERS]
    for item in items:
        if any(map(item.path.is_relative_to, folders)) and "smol" not in item.fixturenames:
            item.add_marker(pytest.mark.in_process)


def pytest_ignore_collect(collection_path, config):
    """The other tests import packages that a GPU's machine may lack."""
    own = config.rootpath / "tests/backends/cuda"
    is_other = not (own.is_relative_to(collection_path) or collection_path.is_relative_to(own))
    return (config.option.markexpr == "gpu" and is_other) or None


@pytest.fixture(scope="session")
def smol():
    """The folder of SmolLM2-135M-Instruct."""
    from huggingface_hub import snapshot_download

    files = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": ["*/*"]}
    return snapshot_download(SMOL, revision=SMOL_COMMIT, **files)


@pytest.fixture(scope="session")
def smol_tokenizer(smol):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smol)


@pytest.fixture(scope="session")
def smol_reference(smol):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama with a vocabulary of 333 and no tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    write_random_model(folder, "llama", max_position_embeddings=4096)
    return folder


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory, smol_tokenizer):
    """A random Llama with SmolLM2's tokenizer: it talks nonsense, and quickly."""
    folder = tmp_path_factory.mktemp("tiny-chat")
    sizes = {"vocab_size": len(smol_tokenizer), "max_position_embeddings": 32768}
    write_random_model(folder, "llama", eos_token_id=2, **sizes)
    smol_tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_server(tiny_chat, tmp_path_factory):
    """One process for all tests that need only `tiny_chat` with other backend settings. Starting
    a server takes seconds; loading this model into one does not. Call it with a name."""
    from tests.support.server import Server

    config = tmp_path_factory.mktemp("tiny-server") / "tidemill.toml"
    config.write_text(
        "".join(
            f'[[backends]]\nmodel = "{tiny_chat}"\nserved_model_name = "{name}"\nlazy = true\n'
            f'kv_cache_memory = "64MiB"\n{settings}\n'
            for name, settings in TINY_BACKENDS.items()
        )
    )
    with Server("--config", config) as running:
        yield running.asking


@pytest.fixture(scope="session")
def server(smol):
    """A real server process with SmolLM2-135M-Instruct."""
    from tests.support.server import Server

    with Server(*PINNED_SMOL) as running:
        yield running


@pytest.fixture(scope="session")
def retriever(tiny_chat, tmp_path_factory):
    """A server with the models "chat", "embed" and "rerank". Call it with a name."""
    from tests.support.server import Server

    models = {"chat": tiny_chat, "embed": EMBEDDER, "rerank": RERANKER}
    config = tmp_path_factory.mktemp("retriever") / "tidemill.toml"
    config.write_text(
        "".join(
            f'[[backends]]\nmodel = "{model}"\nserved_model_name = "{name}"\nmax_waiting = 64\n'
            for name, model in models.items()
        )
    )
    with Server("--config", config) as running:
        yield running.asking
