"""tidemill's public Python API. The packages behind it are internal."""

from backends.base import Backend, BackendInfo
from backends.errors import (
    GenerationError,
    OverloadedError,
    RequestError,
    StartupError,
    UnavailableError,
)
from backends.output import Delta, PromptInfo, TokenInfo, Usage
from backends.request import Chat, GenerationRequest
from backends.sampling import SamplingParams
from backends.version import VERSION

__version__ = VERSION
__all__ = [
    "Backend",
    "BackendInfo",
    "Chat",
    "Delta",
    "GenerationError",
    "GenerationRequest",
    "OverloadedError",
    "PromptInfo",
    "RequestError",
    "SamplingParams",
    "StartupError",
    "TokenInfo",
    "UnavailableError",
    "Usage",
]

if __name__ == "__main__":
    from gateway.cli.main import main

    main()
