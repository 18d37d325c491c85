"""The entry point: any problem that a user can fix becomes one line and a non-zero exit."""

from __future__ import annotations

import io
import os
import sys
from typing import Annotated, NoReturn

import typer

from backends.contract.errors import RequestError, StartupError, one_line
from backends.contract.version import VERSION
from backends.runtime.machine import share_one_heap
from gateway.cli import models, store, verify
from gateway.cli.batch.arguments import run_batch
from gateway.cli.bench.arguments import bench
from gateway.cli.command import SettingsCommand
from gateway.cli.preflight.arguments import preflight
from gateway.cli.quantize import quantize
from gateway.cli.run import run
from gateway.cli.serve import serve
from gateway.cli.transcribe import transcribe
from gateway.cli.value_names import name_values
from gateway.server.logs import configure_logging

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    # Its tables cut long flags off.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (serve, run, run_batch):
    app.command(cls=SettingsCommand)(command)
app.command()(transcribe)
app.command()(store.pull)
app.command("list")(store.list_models)
app.command("ls", hidden=True)(store.list_models)
app.command()(store.rm)
app.command()(store.create)
app.command()(quantize)
app.command()(models.show)
app.command()(models.ps)
app.command()(models.stop)
app.command()(bench)
app.command(cls=SettingsCommand)(preflight)
app.add_typer(verify.app, name="verify")


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """An OpenAI-compatible inference server: fast, exact, and strict about parameters."""
    if version:
        typer.echo(f"tidemill {VERSION}")
        raise typer.Exit
    if not context.invoked_subcommand:
        typer.echo(context.get_help())
        raise typer.Exit


def main() -> NoReturn:
    share_one_heap()
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Model names may not be ASCII.
    try:
        commands = typer.main.get_command(app)
        name_values(commands)
        status = commands.main(prog_name="tidemill", standalone_mode=False) or 0
    except (StartupError, RequestError) as error:
        status = _fail(one_line(error), 1)
    except typer.TyperException as error:
        status = _fail(error.format_message(), 2)
    except typer.Abort:
        status = 130
    sys.stdout.flush()
    sys.stderr.flush()
    # A model that is still downloading or compiling on another thread must not hold up the exit.
    os._exit(status)


def _fail(message: str, status: int) -> int:
    print(f"tidemill: error: {message}", file=sys.stderr)
    return status
