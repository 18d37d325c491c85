"""The tokenizer, for clients such as lm-eval that score by token ids."""

from __future__ import annotations

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from backends.contract.errors import RequestError
from backends.contract.request import Chat
from gateway.http.described import DescribedRoute, Operation
from gateway.http.documents import Json
from gateway.http.fields import agreed
from gateway.http.responses import JsonResponse
from gateway.routes.tokenizer_bodies import DetokenizeBody, TokenizeBody
from gateway.serving.reading import read_fields
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service
from gateway.serving.tokenizing import as_read_by, encode_prompt, on_a_thread, require_template


async def tokenize(request: Request) -> Response:
    """Token ids of a text or a conversation."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    with state.within_client_limits():
        body = await read_fields(request, TokenizeBody)
        text = agreed(prompt=body.prompt, content=body.content)
        if (text is None) == (body.messages is None):
            raise RequestError("give either prompt or messages", param="prompt")
        if body.tools and body.messages is None:
            raise RequestError("tools need messages, not a prompt", param="tools")
        backend, template = await require_template(service, body.model)
        prompt: str | Chat = text or ""
        if body.messages:
            chat = await service.run_sized(state, partial(body.chat, body.messages))
            prompt = await as_read_by(service, state, backend, chat)

        def reply() -> Response:
            names = template.token_names(ids) if body.return_token_strs else None
            sizes = {"count": len(ids), "max_model_len": backend.info().context_length}
            tokens = _with_pieces(ids, template.token_bytes(ids)) if body.with_pieces else ids
            return JsonResponse(sizes | {"tokens": tokens, "token_strs": names})

        ids = await encode_prompt(
            service, state, template, prompt, add_special_tokens=body.adds_special_tokens()
        )
        return await on_a_thread(service, state, reply)


def _with_pieces(ids: list[int], spellings: list[bytes]) -> list[Json]:
    """Give each token its text or, if it is only a part of a character, its bytes."""
    tokens: list[Json] = []
    for token, spelling in zip(ids, spellings, strict=True):
        try:
            tokens.append({"id": token, "piece": spelling.decode()})
        except UnicodeDecodeError:
            tokens.append({"id": token, "piece": list(spelling)})
    return tokens


async def detokenize(request: Request) -> Response:
    """The text of token ids."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    with state.within_client_limits():
        body = await read_fields(request, DetokenizeBody)
        _, template = await require_template(service, body.model)
        state.charge(len(body.tokens))

        def reply() -> Response:
            text = template.decode(body.tokens)
            return JsonResponse({"prompt": text, "content": text})

        return await on_a_thread(service, state, reply)


async def tokenizer_info(request: Request) -> Response:
    """The tokenizer's special tokens and chat template."""
    backend, template = await require_template(
        Service.of(request), request.query_params.get("model")
    )
    return JsonResponse({**template.describe(), "model_max_length": backend.info().context_length})


_TOKENIZE = Operation(
    "Models",
    "`tokens`, `token_strs`, `count` and `max_model_len`.",
    body=TokenizeBody,
    example={"prompt": "A tide mill"},
)
_DETOKENIZE = Operation(
    "Models",
    "The text, as `prompt` and as `content`.",
    body=DetokenizeBody,
    example={"tokens": [50]},
)
ROUTES = [
    DescribedRoute("/tokenize", tokenize, _TOKENIZE),
    DescribedRoute("/detokenize", detokenize, _DETOKENIZE),
    DescribedRoute("/tokenizer_info", tokenizer_info, Operation("Models", parameters=("model",))),
]
