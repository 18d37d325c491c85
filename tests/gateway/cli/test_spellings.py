"""Command lines that were written for vLLM and llama-server."""

import re
import shlex

import pytest
import typer

from backends.contract.errors import StartupError
from gateway.cli.command import GROUPS
from gateway.cli.main import app
from gateway.config.loading import flag_fields, load_config
from tests.support.server import run_tidemill


def understood(line):
    serve = typer.main.get_command(app).commands["serve"]
    given = serve.make_context("serve", shlex.split(line)).params
    return load_config(
        {name: value for name, value in given.items() if value not in (None, ())}, {}
    )


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--model a/b -tp 2 --max_model_len=4k",
            "a/b --tensor-parallel-size 2 --max-model-len 4000",
        ),
        ("-m m.gguf -c 4K -np 4 -t -1", "m.gguf --max-model-len 4096 --max-num-seqs 4"),
        ("-hf a/b -c 0 -ngl 0", "a/b:Q4_K_M --device cpu"),
        ("-hf a/b:Q8_0 --embedding -a e", "a/b:Q8_0 --task embed --served-model-name e"),
        ("a/b --offline --disable-log-requests", "a/b --no-download --no-enable-log-requests"),
        ("a/b --ctx_size=8 -n=5 -ub 32", "a/b -c 8 --max-tokens-cap 5 --max-num-batched-tokens 32"),
        (
            "--enable-lora --lora-modules x=p y=q a/b --max-lora-rank 64",
            "a/b --lora-modules x=p --lora-modules y=q",
        ),
        ("a/b --dtype half --api-key -m", "a/b --dtype float16 --api-key=-m"),
    ],
)
def test_their_spellings_mean_our_settings(theirs, ours):
    assert understood(theirs) == understood(ours)


def test_flags_that_are_not_needed_are_said_to_be_so(capsys):
    flags = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser=qwen3 --jinja"
    assert understood(f"{flags} -fa on a/b") == understood("a/b")
    said = re.findall(r"tidemill: (\S+) is not needed", capsys.readouterr().err)
    assert said == [*re.findall(r"--[\w-]+", flags), "-fa"]


@pytest.mark.parametrize(("flags", "advice"), [("--temp 0", "--sampling"), ("-c", "needs a value")])
def test_what_would_change_replies_is_not_passed_over(flags, advice):
    with pytest.raises(StartupError, match=advice):
        understood(f"a/b {flags}")


def test_the_help_has_every_flag_whole_and_in_a_group():
    shown = run_tidemill("serve", "-h", env={"COLUMNS": "80"}).stdout
    names = {each.name for _, each in flag_fields()}
    assert names == {name for group in GROUPS.values() for name in group}
    assert {f"--{name.replace('_', '-')}" for name in names} <= set(re.split(r"[\s,]+", shown))
    assert all(f"\n{title}:\n" in shown for title in GROUPS)
    assert max(map(len, shown.splitlines())) <= 80
