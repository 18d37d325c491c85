"""tidemill on Ray Serve: `serve run gateway.ray_serve:build config=tidemill.toml`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from backends.contract.errors import StartupError
from gateway.config import validation
from gateway.config.loading import load_config
from gateway.ray_serve.options import RayOptions, deployment_options


def build(arguments: Mapping[str, Any]) -> Any:
    """Build the Ray Serve application. The config is read here, so other nodes need no copy."""
    if not find_spec("ray"):
        raise StartupError('Ray is not installed: run pip install ".[ray]" in a clone')
    where = "the application's args"
    options = validation.build(RayOptions, validation.normalise_keys(arguments, where), where)
    config = load_config({"config": options.config}, os.environ)
    settings = deployment_options(config, options)

    from ray import serve

    from gateway.ray_serve.replica import Replica

    return serve.deployment(serve.ingress()(Replica), **settings).bind(config)
