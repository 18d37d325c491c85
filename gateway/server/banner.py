"""What a person sees once the server is ready."""

from __future__ import annotations

import json
import shlex

from backends.contract.version import VERSION
from gateway.serving.service import Service
from gateway.serving.slot import Slot

_FIRST_REQUESTS: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
    "embed": ("/v1/embeddings", {"input": "Hello"}),
    "rerank": ("/v1/rerank", {"query": "Hello", "documents": ["Hi", "Bye"]}),
}


def banner(service: Service, url: str) -> str:
    slots = service.catalog.slots
    first = service.catalog.models[service.catalog.resolve(None)][0]
    path, fields = _FIRST_REQUESTS[(first.tasks or ("generate",))[0]]
    body = {"model": first.name, **fields}
    lines = [f"tidemill {VERSION} is ready at {url}"]
    lines += [f"  {slot.name}: {_describe(slot)}" for slot in slots]
    key = ' -H "Authorization: Bearer $KEY"' if service.config.keys else ""
    lines += [f"  curl {url}{path}{key} --json {shlex.quote(json.dumps(body))}"]
    return "\n".join(lines)


def _describe(slot: Slot) -> str:
    if not slot.loaded:
        return f"cannot load: {slot.load_error}" if slot.load_error else "loads at first use"
    info = slot.backend.info()
    parts = [info.description or slot.kind]
    parts += [f"context {info.context_length}"] if info.context_length else []
    parts += [f"{form} tool calls"] if (form := info.details.get("tool_format")) else []
    return ", ".join([*parts, "exact" if info.exact else "not exact"])
