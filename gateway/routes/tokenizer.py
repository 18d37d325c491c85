"""The tokenizer, for clients such as lm-eval that score by token ids."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from backends.contract.backend import Backend
from backends.contract.checks import check_token_ids
from backends.contract.errors import RequestError
from backends.contract.request import Chat
from gateway.http.responses import JsonResponse, large_json
from gateway.routes.tokenizer_bodies import DetokenizeBody, TokenizeBody
from gateway.serving.service import Service

if TYPE_CHECKING:
    from backends.chat.template import ChatTemplate


async def _find(service: Service, model: str | None) -> tuple[Backend, ChatTemplate]:
    for slot in service.catalog.models[service.catalog.resolve(model)]:
        await slot.require_ready()
        if template := slot.backend.template():
            return slot.backend, template
    raise RequestError("this model's backend has no tokenizer", param="model")


async def tokenize(request: Request) -> Response:
    """Token ids of a text or a conversation."""
    service = Service.of(request)
    body = await service.read(request, TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages", param="prompt")
    backend, template = await _find(service, body.model)
    tokenizer = template.tokenizer

    def reply() -> dict[str, Any]:
        if body.prompt is not None:
            ids = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        else:
            messages = [message.plain() for message in body.messages or ()]
            chat = Chat(messages, body.chat_template_kwargs, body.add_generation_prompt)
            ids = template.guard.encode(template.render(chat))
        names = list(map(tokenizer.fast.id_to_token, ids)) if body.return_token_strs else None
        limit = backend.info().context_length
        return {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": names}

    return await large_json(reply)


async def detokenize(request: Request) -> Response:
    """The text of token ids."""
    service = Service.of(request)
    body = await service.read(request, DetokenizeBody)
    _, template = await _find(service, body.model)

    def reply() -> dict[str, Any]:
        check_token_ids(body.tokens, template.tokenizer.size, "tokens")
        return {"prompt": template.tokenizer.decode(body.tokens)}

    return await large_json(reply)


async def tokenizer_info(request: Request) -> Response:
    """The tokenizer's special tokens and chat template."""
    backend, template = await _find(Service.of(request), request.query_params.get("model"))
    pretrained = template.tokenizer.pretrained
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    return JsonResponse(
        {
            "tokenizer_class": type(pretrained).__name__,
            "model_max_length": backend.info().context_length,
            **{name: getattr(pretrained, name) for name in names},
        }
    )


ROUTES = [
    Route("/tokenize", tokenize, methods=["POST"]),
    Route("/detokenize", detokenize, methods=["POST"]),
    Route("/tokenizer_info", tokenizer_info),
]
