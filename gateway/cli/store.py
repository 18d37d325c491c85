"""tidemill pull, list, create and rm"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from backends.contract.errors import StartupError
from backends.contract.sizes import format_size
from backends.runtime.files import find_files
from backends.runtime.options import LocalOptions
from backends.weights.aliases import STORE as ALIAS_STORE
from backends.weights.aliases import alias_files, find_alias, remove_alias
from backends.weights.gguf_names import usual_tag
from backends.weights.hub_cache import cached_models, remove_cached
from backends.weights.ollama_store import find_manifest
from backends.weights.short_names import short_name
from backends.weights.store import stored_models, suggestion
from gateway.cli.flags import given, with_setting_flags
from gateway.cli.terminal import note


@with_setting_flags(LocalOptions, only=("revision", "base_model", "mmproj", "trust_remote_code"))
def pull(
    model: Annotated[str, typer.Argument(help="A short name, a hub name, or owner/repo:Q4_K_M.")],
    **flags: Any,
) -> None:
    """Download a model from Hugging Face, or bring it up to date."""
    options = LocalOptions(model, **given(**flags))
    files = find_files(options)
    typer.echo(f"{model} is in {files.adapter or files.weights}")
    typer.echo(f"It runs: {_verdict(options)}")


def create(
    name: Annotated[str, typer.Argument(help="The new name.")],
    file: Annotated[Path, typer.Option("--file", "-f", help="As Ollama's.")] = Path("Modelfile"),
) -> None:
    """Make an alias: a name for a model with a system prompt and defaults."""
    from backends.offline.creating import create_alias, read_modelfile

    others = [model for model in stored_models() if model.store != ALIAS_STORE]
    create_alias(name, read_modelfile(file))
    for model in others:
        if model.name.lower() in (name.lower(), f"{name.lower()}:latest"):
            note(f"It hides the model {model.name}, until you remove it with tidemill rm.")
    typer.echo(f"Created {name}. Try: tidemill run {name}")


def list_models() -> None:
    """Show the models in Hugging Face's cache and in Ollama's store, and the aliases."""
    from backends.offline.survey import first_model_advice

    models = stored_models()
    if not models:
        typer.echo(f"There are no models yet. {first_model_advice()}")
        return
    width = max(len(model.name) for model in models)

    def print_row(name: str, size: str, store: str, verdict: str) -> None:
        typer.echo(f"{name:{width}}  {size:>9}  {store:12}  {verdict}")

    print_row("NAME", "SIZE", "STORE", "RUNS")
    for model in models:
        verdict = _verdict(LocalOptions(model.name))
        print_row(model.name, format_size(model.size), model.store, verdict)


def rm(models: Annotated[list[str], typer.Argument(help="Names from tidemill list.")]) -> None:
    """Delete aliases, or models from Hugging Face's cache, which other programs share."""
    for model in models:
        if remove_alias(model):
            typer.echo(f"Removed the alias {model}")
        elif find_manifest(model):
            raise StartupError(f"{model} is Ollama's, whose store we only read; use ollama rm")
        elif removal := remove_cached(_full_name(model)):
            typer.echo(f"Removed {model}, which frees {format_size(removal.freed_bytes)}:")
            for path in removal.files:
                typer.echo(f"  {path}")
            for name in _aliases_of(model):
                note(f"The alias {name} cannot run until you pull its model again.")
        else:
            hint = suggestion(model, [stored.name for stored in stored_models()])
            raise StartupError(f"there is no model {model!r} on this machine{hint}")


def _aliases_of(model: str) -> Iterator[str]:
    for name in alias_files():
        with suppress(StartupError):  # A damaged one is for list to report.
            alias = find_alias(name)
            if alias and alias.model.lower() == model.lower():
                yield name


def _full_name(model: str) -> str:
    """Return the one file that a short name stands for, and not its whole repository."""
    known = short_name(model)
    if known is None:
        return model
    prefix = f"{known.repository}:"
    names = [stored.name for stored in cached_models() if stored.name.startswith(prefix)]
    tag = usual_tag([name.removeprefix(prefix) for name in names])
    if names and not tag:
        raise StartupError(f"{model} has several files; name one of {', '.join(names)}")
    return prefix + tag if tag else known.repository


def _verdict(options: LocalOptions) -> str:
    """Say in a few words how a model would run, or why it would not."""
    from backends.offline.survey import outlook

    survey = outlook(options)
    if survey.is_incomplete:
        return "no: incomplete; finish it with tidemill pull"
    if survey.task is None:
        return f"no: {survey.cause}"
    speed = "fast, exact" if survey.exact else "slower, not exact"
    if survey.takes_images:
        return f"{speed} (pictures)"
    return speed if survey.task == "generate" else f"{speed} ({survey.task})"
