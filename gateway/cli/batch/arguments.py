"""The command line of a batch job."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from backends.runtime.options import LocalOptions
from gateway.cli.flags import flag_names, given, with_setting_flags
from gateway.config.loading import load_config
from gateway.config.schema import ServingOptions

# 1 says that the job could not run, and 2 that its command line is wrong.
_SOME_ROWS_FAILED = 3


@with_setting_flags(ServingOptions, only=("lora_modules",))
@with_setting_flags(LocalOptions)
def run_batch(
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help="Requests, as JSONL.")],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="Replies. If it has some, the job goes on.")
    ],
    model: Annotated[str | None, typer.Argument(help="As for tidemill serve.")] = None,
    config: Annotated[str | None, typer.Option(help="A TOML file that lists backends.")] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(
            *flag_names("served_model_name"), help="The rows' name for the model; may repeat."
        ),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Ask again for the output's rows with errors.")
    ] = False,
    **flags: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    from gateway.cli.batch.job import run_job

    settings = given(model=model, config=config, served_model_name=served_model_name, **flags)
    loaded_config = load_config(settings, os.environ)
    tally = run_job(loaded_config, input_file, output_file, retries=retry_failed)
    typer.echo(f"{output_file} has {tally.rows} rows, {tally.errors} of them errors", err=True)
    if tally.errors:
        typer.echo("Correct those rows if need be, and run again with --retry-failed.", err=True)
        raise typer.Exit(_SOME_ROWS_FAILED)
