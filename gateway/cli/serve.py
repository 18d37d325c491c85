"""tidemill serve"""

from __future__ import annotations

import os
from typing import Annotated, Any

import typer

from gateway.cli.flags import given, with_setting_flags
from gateway.config.loading import ConfigSource

_MODEL = (
    "A name from tidemill list, a short name, a hub name, owner/repo:Q4_K_M, or a path. "
    "Default: all that tidemill list shows, each loaded at first use."
)


@with_setting_flags()
def serve(
    model: Annotated[str | None, typer.Argument(help=_MODEL)] = None,
    config: Annotated[str | None, typer.Option(help="A TOML file that lists backends.")] = None,
    **flags: Any,
) -> None:
    """Serve models over OpenAI's, Anthropic's and Ollama's APIs."""
    from gateway.server import serve as server

    server.serve(ConfigSource(given(model=model, config=config, **flags), os.environ))
