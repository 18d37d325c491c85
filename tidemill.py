"""tidemill's public Python API. The packages behind it are internal."""

from backends.base import Backend, BackendInfo
from backends.engine import Engine
from backends.errors import (
    GenerationError,
    OverloadedError,
    RequestError,
    StartupError,
    UnavailableError,
)
from backends.output import Delta, PromptInfo, TokenInfo, ToolCall, Usage
from backends.request import Chat, Constraint, GenerationRequest, Tools
from backends.sampling import SamplingParams
from backends.version import VERSION

__version__ = VERSION
__all__ = [
    "Backend",
    "BackendInfo",
    "Chat",
    "Constraint",
    "Delta",
    "Engine",
    "GenerationError",
    "GenerationRequest",
    "OverloadedError",
    "PromptInfo",
    "RequestError",
    "SamplingParams",
    "StartupError",
    "TokenInfo",
    "ToolCall",
    "Tools",
    "UnavailableError",
    "Usage",
]

if __name__ == "__main__":
    from gateway.cli.main import main

    main()
