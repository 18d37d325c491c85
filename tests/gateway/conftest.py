"""Servers in the tests' own process. Imports wait, since the GPU tests load this file too."""

import sys

import pytest

# These download a model, or write one for a server process.
_SLOW_FIXTURES = {"smol", "tiny"}
_VARIANTS = {
    "capped": "max_tokens_cap = 32",
    "fleeting": "",
    "short": "max_model_len = 512",
    "unclamped": "max_model_len = 64\nclamp_max_tokens = false",
    "tuned": "sampling = { temperature = 0.25, top_p = 0.75 }",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = set(item.fixturenames)
        if "in_process" in fixtures and not fixtures & _SLOW_FIXTURES:
            item.add_marker(pytest.mark.in_process)


@pytest.fixture(scope="session")
def in_process(tmp_path_factory):
    """Makes an `InProcessServer` from a config's text. It can serve stand-ins and parrots."""
    from tests.support.in_process import InProcessServer
    from tests.support.plugin import install_parrot
    from tests.support.stand_in import placing_stand_ins

    def make(config):
        path = tmp_path_factory.mktemp("config") / "tidemill.toml"
        path.write_text(config)
        return InProcessServer(path)

    plugins = tmp_path_factory.mktemp("plugins")
    install_parrot(plugins)
    sys.path.append(str(plugins))
    with placing_stand_ins():
        yield make
    sys.path.remove(str(plugins))


@pytest.fixture(scope="session")
def quick_backend(tmp_path_factory):
    """Makes the `[[backends]]` table of a model that babbles."""
    from tests.support.models import QUICK
    from tests.support.stand_in import write_stand_in

    folder = tmp_path_factory.mktemp("quick")
    write_stand_in(folder)

    def table(name=QUICK, settings=""):
        return f'[[backends]]\nmodel = "{folder}"\nserved_model_name = "{name}"\n{settings}\n'

    return table


@pytest.fixture(scope="session")
def quick(in_process, quick_backend):
    """A server with one model, `QUICK`, which babbles."""
    with in_process(quick_backend()) as running:
        yield running


@pytest.fixture(scope="session")
def variants(in_process, quick_backend):
    """A server that has that model with other settings. Call it with a name from `_VARIANTS`."""
    tables = (quick_backend(name, f"lazy = true\n{more}") for name, more in _VARIANTS.items())
    with in_process("".join(tables)) as running:
        yield running.asking
