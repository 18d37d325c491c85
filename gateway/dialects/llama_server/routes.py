"""GET /props and POST /apply-template"""

from __future__ import annotations

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from backends.contract.backend import BackendInfo
from backends.contract.version import VERSION
from gateway.dialects.openai.messages import ConversationFields, Message
from gateway.http.documents import Json
from gateway.http.responses import JsonResponse
from gateway.serving.model_entry import ModelEntry
from gateway.serving.reading import read_fields
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service
from gateway.serving.tokenizing import as_read_by, on_a_thread, require_template


class ApplyTemplateBody(ConversationFields):
    refused_unless = {"chat_template": ()}

    model: str | None = None
    messages: list[Message] = Field(min_length=1)


async def apply_template(request: Request) -> Response:
    """The prompt that a conversation becomes, as text."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    with state.within_client_limits():
        body = await read_fields(request, ApplyTemplateBody)
        backend, template = await require_template(service, body.model)
        state.charge(state.estimated_tokens)
        given = await service.run_sized(state, lambda: body.chat(body.messages))
        chat = await as_read_by(service, state, backend, given)

        def reply() -> Response:
            return JsonResponse({"prompt": template.prompt_text(chat)})

        return await on_a_thread(service, state, reply)


async def properties(request: Request) -> Response:
    """A model's context length, sampling defaults and chat template."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    name = service.catalog.resolve(request.query_params.get("model"))

    async def describe(entries: list[ModelEntry]) -> Json:
        entry = next((entry for entry in entries if entry.can_serve), entries[0])
        async with entry.used(state) as backend:
            template = backend.template()
            return _properties(name, backend.info(), template.describe() if template else {})

    return JsonResponse(await service.catalog.with_entries(name, describe))


def _properties(name: str, info: BackendInfo, tokenizer: Json) -> Json:
    source = tokenizer.get("chat_template")
    if isinstance(source, dict):
        source = source.get("default")
    sampling = dict(info.default_sampling)
    return {
        "model_alias": name,
        # A client has no use for a path on this machine.
        "model_path": name,
        # llama.cpp has the defaults under `params`, and ik_llama.cpp beside `n_ctx`.
        "default_generation_settings": {
            "n_ctx": info.context_length,
            "params": sampling,
            **sampling,
        },
        "n_ctx": info.context_length,
        "total_slots": info.details.get("scheduler", {}).get("max_num_seqs", 1),
        "chat_template": source or "",
        "bos_token": tokenizer.get("bos_token") or "",
        "eos_token": tokenizer.get("eos_token") or "",
        "modalities": {"vision": bool(info.details.get("takes_images")), "audio": False},
        "build_info": f"tidemill {VERSION}",
    }
