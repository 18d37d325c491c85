"""tidemill's public Python API. The packages behind it are internal."""

from backends.contract.backend import Backend, BackendInfo
from backends.contract.errors import (
    GenerationError,
    OverloadedError,
    RequestError,
    StartupError,
    UnavailableError,
)
from backends.contract.output import Delta, PromptInfo, TokenInfo, ToolCall, Usage
from backends.contract.request import Chat, Constraint, GenerationRequest, Pooling, Tools
from backends.contract.sampling import SamplingParams
from backends.contract.speech import Segment, Speech, Transcription, Word
from backends.contract.version import VERSION
from backends.offline.engine import Engine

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
    "Pooling",
    "PromptInfo",
    "RequestError",
    "SamplingParams",
    "Segment",
    "Speech",
    "StartupError",
    "TokenInfo",
    "ToolCall",
    "Tools",
    "Transcription",
    "UnavailableError",
    "Usage",
    "Word",
]

if __name__ == "__main__":
    from gateway.cli.main import main

    main()
