"""tidemill serve"""

from __future__ import annotations

import os
from typing import Annotated, Any

import typer

from gateway.cli.flags import given, with_setting_flags
from gateway.config.loading import load_config


@with_setting_flags()
def serve(
    model: Annotated[
        str | None, typer.Argument(help="A hub name, owner/repo:Q4_K_M, a folder or a GGUF file.")
    ] = None,
    config: Annotated[str | None, typer.Option(help="A TOML file that lists backends.")] = None,
    **flags: Any,
) -> None:
    """Serve models over OpenAI's API."""
    from gateway.server import serve as server

    server.serve(load_config(given(model=model, config=config, **flags), os.environ))
