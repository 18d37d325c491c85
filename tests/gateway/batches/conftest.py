import pytest


@pytest.fixture
def serve(in_process, tmp_path):
    """Makes a server from a config's tables. All servers of a test share `tmp_path / "state"`."""

    def make(tables, server=""):
        return in_process(f'[server]\nstate_dir = "{tmp_path / "state"}"\n{server}\n{tables}')

    return make
