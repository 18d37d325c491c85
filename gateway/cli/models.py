"""tidemill show, ps and stop"""

from __future__ import annotations

import textwrap
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from backends.contract.errors import StartupError
from backends.contract.sizes import format_size
from backends.runtime.files import find_files
from backends.runtime.options import LocalOptions
from backends.weights.aliases import find_alias
from backends.weights.modelfile import modelfile_text
from gateway.cli.running_server import ApiKey, Url, required_servers
from gateway.cli.terminal import harmless
from gateway.http.documents import Json


def show(
    model: Annotated[str, typer.Argument(help="A name from tidemill list, or a path.")],
    system: Annotated[bool, typer.Option("--system", help="Only the system prompt.")] = False,
    parameters: Annotated[bool, typer.Option("--parameters", help="Only the defaults.")] = False,
    template: Annotated[bool, typer.Option("--template", help="Only the chat template.")] = False,
    modelfile: Annotated[bool, typer.Option("--modelfile", help="As a Modelfile.")] = False,
) -> None:
    """Describe a model, without loading it."""
    from backends.local.description import describe_files
    from gateway.dialects.ollama.showing import shown

    options = LocalOptions(model, download=False)
    description = shown(model, describe_files(options, find_files(options)))
    # A server's clients are told no paths, but here an alias is shown with its model.
    if alias := find_alias(model):
        description["modelfile"] = modelfile_text(alias.model, alias.modelfile, alias.adapter)
        description["details"]["parent_model"] = alias.model
    parts = {
        "system": system,
        "parameters": parameters,
        "template": template,
        "modelfile": modelfile,
    }
    texts = [description[part] for part, is_wanted in parts.items() if is_wanted]
    typer.echo(harmless("\n".join(texts) if texts else summary(description)))


def summary(description: Json) -> str:
    """Lay out what /api/show says of a model."""
    details = description["details"]
    facts = {
        "alias of": details["parent_model"],
        "architecture": details["family"],
        "parameters": details["parameter_size"],
        "context length": description["model_info"].get(f"{details['family']}.context_length"),
        "weights": f"{details['format']} {details['quantization_level']}".strip(),
    }
    sections = {
        "Model": "\n".join(f"{name:30} {value}" for name, value in facts.items() if value),
        "Capabilities": "\n".join(description["capabilities"]),
        "Parameters": description["parameters"],
        "System": description["system"],
    }
    return "\n\n".join(
        f"{title}\n{textwrap.indent(text, '  ')}" for title, text in sections.items() if text
    )


def ps(url: Url = None, api_key: ApiKey = None) -> None:
    """Show the models that running servers have loaded."""
    rows = [("NAME", "SIZE", "DEVICE", "CONTEXT", "UNTIL", "SERVER")]
    for server in required_servers(url, api_key):
        for model in server.loaded():
            device = "GPU" if model["size_vram"] else "CPU"
            size = format_size(model["size"])
            context = str(model["context_length"] or "")
            until = _until(datetime.fromisoformat(model["expires_at"]))
            rows.append((harmless(model["name"]), size, device, context, until, server.url))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        typer.echo("  ".join(cells).rstrip())


def stop(
    model: Annotated[str, typer.Argument(help="A name from tidemill ps.")],
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Unload a model, once its running requests are done."""
    servers = [server for server in required_servers(url, api_key) if server.offers(model)]
    if not servers:
        raise StartupError(f"no running server offers {model}")
    for server in servers:
        if not server.unload(model):
            raise StartupError(f"{server.url} keeps {model} loaded, since it has no --lazy")


def _until(expiry: datetime) -> str:
    left = expiry - datetime.now(UTC)
    # A model that is in use has no end yet either.
    if left > timedelta(days=365):
        return "no end set"
    return f"{max(0, left.total_seconds()) / 60:.0f} min from now"
