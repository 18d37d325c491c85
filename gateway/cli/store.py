"""tidemill pull, list and rm"""

from __future__ import annotations

from typing import Annotated, Any

import typer

from backends.contract.errors import StartupError
from backends.contract.sizes import format_size
from backends.runtime.files import find_files
from backends.runtime.options import LocalOptions
from backends.weights.hub_cache import remove_cached
from backends.weights.ollama_store import find_manifest
from backends.weights.store import stored_models, suggestion
from gateway.cli.flags import given, with_setting_flags


@with_setting_flags(LocalOptions, only=("revision", "base_model", "trust_remote_code"))
def pull(
    model: Annotated[str, typer.Argument(help="A hub name, or owner/repo:Q4_K_M.")],
    **flags: Any,
) -> None:
    """Download a model from Hugging Face, or bring it up to date."""
    options = LocalOptions(model, **given(**flags))
    files = find_files(options)
    typer.echo(f"{model} is in {files.adapter or files.weights}")
    typer.echo(f"It runs: {_verdict(options)}")


def list_models() -> None:
    """Show the models in Hugging Face's cache and in Ollama's store."""
    models = stored_models()
    if not models:
        typer.echo("There are no models yet. Get one with tidemill pull.")
        return
    width = max(len(model.name) for model in models)

    def print_row(name: str, size: str, store: str, verdict: str) -> None:
        typer.echo(f"{name:{width}}  {size:>9}  {store:12}  {verdict}")

    print_row("NAME", "SIZE", "STORE", "RUNS")
    for model in models:
        verdict = _verdict(LocalOptions(model.name))
        print_row(model.name, format_size(model.size), model.store, verdict)


def rm(models: Annotated[list[str], typer.Argument(help="Names from tidemill list.")]) -> None:
    """Delete models from Hugging Face's cache, which other programs share."""
    for model in models:
        if removal := remove_cached(model):
            typer.echo(f"Removed {model}, which frees {format_size(removal.freed_bytes)}:")
            for path in removal.files:
                typer.echo(f"  {path}")
        elif find_manifest(model):
            raise StartupError(f"{model} is Ollama's, whose store we only read; use ollama rm")
        else:
            hint = suggestion(model, [stored.name for stored in stored_models()])
            raise StartupError(f"there is no model {model!r} on this machine{hint}")


def _verdict(options: LocalOptions) -> str:
    """Say in a few words how a model would run, or why it would not."""
    from backends.offline.survey import outlook

    survey = outlook(options)
    if survey.task is None:
        return f"no: {survey.cause}"
    speed = "fast, exact" if survey.exact else "slower, not exact"
    return speed if survey.task == "generate" else f"{speed} ({survey.task})"
