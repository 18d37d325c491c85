"""The APIs that the server speaks. Each folder's `dialect.py` has a `DIALECT`."""

from __future__ import annotations

from importlib import import_module

from gateway.dialects.dialect import Dialect

NAMES = (
    "openai",
    "sglang",
    "responses",
    "anthropic",
    "ollama",
    "rerank",
    "pooling",
    "decisions",
    "llama_server",
)


def served_dialects() -> list[Dialect]:
    return [import_module(f"{__package__}.{name}.dialect").DIALECT for name in NAMES]
