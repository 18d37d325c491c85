import re

import pytest
import typer

from gateway.cli.main import app
from gateway.cli.value_names import name_values

COMMANDS = typer.main.get_command(app)
name_values(COMMANDS)


@pytest.mark.parametrize("name", [*COMMANDS.commands, "verify record", "verify check"])
def test_help_names_values_and_no_types(name, capsys):
    COMMANDS.main([*name.split(), "--help"], "tidemill", standalone_mode=False)
    text = capsys.readouterr().out
    assert f"Usage: tidemill {name}" in text
    assert not re.search(r"<(str|int|float|path)", text)
