"""What a person sees once the server is ready."""

from __future__ import annotations

import json
import shlex

from backends.contract.version import VERSION
from gateway.serving.model_entry import ModelEntry
from gateway.serving.service import Service

_FIRST_REQUESTS: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
    "embed": ("/v1/embeddings", {"input": "Hello"}),
    "rerank": ("/v1/rerank", {"query": "Hello", "documents": ["Hi", "Bye"]}),
    "classify": ("/classify", {"input": "Hello"}),
    "token_classify": ("/pooling", {"input": "Hello"}),
}


def banner(service: Service, url: str) -> str:
    entries = service.catalog.entries
    lines = [f"tidemill {VERSION} is ready at {url}"]
    if not entries:
        return "\n".join([*lines, "  It has no model yet. Clients may pull one."])
    first = service.catalog.models[service.catalog.resolve(None)][0]
    task = first.tasks[0] if first.tasks else "generate"
    path, arguments = _first_request(task, first.name)
    lines += [f"  {entry.name}: {_describe(entry)}" for entry in entries]
    key = ' -H "Authorization: Bearer $KEY"' if service.config.keys else ""
    lines += [f"  curl {url}{path}{key} {shlex.join(arguments)}"]
    return "\n".join(lines)


def _first_request(task: str, model: str) -> tuple[str, list[str]]:
    """Return a path, and curl's arguments for its body."""
    if task == "transcribe":
        return "/v1/audio/transcriptions", ["-F", f"model={model}", "-F", "file=@recording.mp3"]
    path, fields = _FIRST_REQUESTS[task]
    return path, ["--json", json.dumps({"model": model, **fields})]


def _describe(entry: ModelEntry) -> str:
    if not entry.loaded:
        return f"cannot load: {entry.load_error}" if entry.load_error else "loads at first use"
    info = entry.backend.info()
    parts = [info.description or entry.kind]
    if info.context_length:
        parts.append(f"context {info.context_length}")
    if tool_format := info.details.get("tool_format"):
        parts.append(f"{tool_format} tool calls")
    parts.append("exact" if info.exact else "not exact")
    return ", ".join(parts)
