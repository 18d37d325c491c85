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
    files = find_files(options := LocalOptions(model, **given(**flags)))
    typer.echo(f"{model} is in {files.adapter or files.weights}")
    typer.echo(f"It runs: {_verdict(options)}")


def list_models() -> None:
    """Show the models in Hugging Face's cache and in Ollama's store."""
    if not (models := stored_models()):
        return typer.echo("There are no models yet. Get one with tidemill pull.")
    row = f"{{:{max(len(each.name) for each in models)}}}  {{:>9}}  {{:12}}  {{}}"
    typer.echo(row.format("NAME", "SIZE", "STORE", "RUNS"))
    for each in models:
        verdict = _verdict(LocalOptions(each.name))
        typer.echo(row.format(each.name, format_size(each.size), each.store, verdict))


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
            hint = suggestion(model, [each.name for each in stored_models()])
            raise StartupError(f"there is no model {model!r} on this machine{hint}")


def _verdict(options: LocalOptions) -> str:
    from backends.offline.survey import outlook

    if (found := outlook(options)).task is None:
        return f"no: {found.cause}"
    speed = "fast, exact" if found.exact else "slower, not exact"
    return speed if found.task == "generate" else f"{speed} ({found.task})"
