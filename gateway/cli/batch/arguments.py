"""The command line of a batch job."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from backends.runtime.options import LocalOptions
from gateway.cli.flags import given, with_setting_flags
from gateway.config.loading import load_config


@with_setting_flags(LocalOptions)
def run_batch(
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help="Requests, as JSONL.")],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="Replies. If it has some, the job goes on.")
    ],
    model: Annotated[str | None, typer.Argument(help="As for tidemill serve.")] = None,
    config: Annotated[str | None, typer.Option(help="A TOML file that lists backends.")] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What the rows call the model; may repeat.")
    ] = None,
    **flags: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    from gateway.cli.batch.job import run_job

    settings = given(model=model, config=config, served_model_name=served_model_name, **flags)
    tally = run_job(load_config(settings, os.environ), input_file, output_file)
    typer.echo(f"{output_file} has {tally.rows} rows, {tally.errors} of them errors", err=True)
