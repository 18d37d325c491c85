"""Checks a request against one model, and turns it into sequences for the scheduler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from backends.chat.grammars.compiler import GrammarCompiler
from backends.chat.grammars.masks import Bits, Grammar, Mask
from backends.chat.messages.attachment_notes import with_attachment_notes
from backends.chat.templates.template import ChatTemplate
from backends.contract.checks import check_number, check_token_ids
from backends.contract.errors import ContextLengthError, RequestError, StartupError, WrongTaskError
from backends.contract.request import MAX_TOP_LOGPROBS, Chat, GenerationRequest, Prompt
from backends.contract.sampling import TUNING_FIELDS, SamplingParams
from backends.local.budget import ThinkingBudget
from backends.local.choice import Choice, Sink
from backends.local.prompts import (
    EncodedPrompt,
    PromptEncoder,
    always_wanted,
    prompt_field,
)
from backends.local.reply_text import ReplyText, TokenRoles
from backends.models.generation_config import suppressed_tokens
from backends.models.source import ModelSource
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext, noise_key
from scheduler.cache.hashing import hash_full_blocks
from scheduler.config import BLOCK_SIZE
from scheduler.sequence import Sequence

if TYPE_CHECKING:
    from backends.vision.model import Vision
    from backends.vision.tower import Tower

_CLAMP_ADVICE = "Lower max_tokens, or turn clamp_max_tokens on to make it a ceiling"


def sampling_defaults(source: ModelSource, options: LocalOptions) -> SamplingParams:
    given = source.generation_config
    defaults = {name: given[name] for name in TUNING_FIELDS if name in given}
    if given.get("do_sample") is False:
        defaults["temperature"] = 0
    stops = given.get("stop_strings") if source.tokenizer else None
    try:
        own = SamplingParams.parse(stop=stops or (), **defaults)
        return SamplingParams(**options.sampling_overrides).with_defaults(own)
    except RequestError as error:
        raise StartupError(f"in the model's generation config, {error}") from error


def _open_vision(tower: Tower, options: LocalOptions) -> Vision:
    from backends.vision.model import Vision

    return Vision(tower, options.media, options.allowed_local_media_path)


def _prompt_scores(request: GenerationRequest, length: int) -> int:
    if request.prompt_logprobs is None:
        return length
    scored = max(0, length - request.score_from)
    return length + scored * (request.prompt_logprobs + len(request.probe_ids))


def _score_from(request: GenerationRequest, length: int, known: list[int]) -> int | None:
    if request.prompt_logprobs is not None:
        return min(request.score_from, length)
    return length if known and request.logprobs is not None else None


def _allowed_tokens(
    mask: Mask | None, budget: ThinkingBudget | None
) -> Callable[[], Bits | None] | None:
    """A grammar lets a thought end anywhere, so it has no objection to the budget."""
    if mask and budget:
        return lambda: mask.allowed() if (forced := budget.allowed()) is None else forced
    return either.allowed if (either := mask or budget) else None


class SequenceBuilder:
    def __init__(
        self,
        source: ModelSource,
        options: LocalOptions,
        vocabulary: int,
        context_length: int,
        tower: Tower | None,
    ) -> None:
        self.tokenizer = tokenizer = source.tokenizer
        self._vocabulary, self._context_length = vocabulary, context_length
        self._eos_ids = frozenset(token for token in source.eos_ids if 0 <= token < vocabulary)
        self._defaults, self._cap = sampling_defaults(source, options), options.max_tokens_cap
        suppressed = suppressed_tokens(source.generation_config)
        self._suppressed_ids = sorted(token for token in suppressed if 0 <= token < vocabulary)
        self._default_max_tokens: int | None = source.generation_config.get("max_new_tokens")
        defaults = options.default_chat_template_kwargs
        self._options = options
        self.vision = _open_vision(tower, options) if tower else None
        part_types = self.vision.part_types if self.vision else None
        system = source.system_prompt if options.system_prompt is None else options.system_prompt
        self.template = ChatTemplate(tokenizer, defaults, part_types, system) if tokenizer else None
        self.encoder = PromptEncoder(
            tokenizer, self.template, vocabulary, context_length, self.vision
        )
        self._grammars: GrammarCompiler | None = None
        self._markers = self.template.marker_ids if self.template else frozenset()
        if tokenizer:
            self._grammars = GrammarCompiler(
                tokenizer,
                vocabulary,
                self._eos_ids,
                max_bytes=options.grammar_bytes,
                max_seconds=options.grammar_seconds,
                marker_ids=self._markers,
            )

    def close(self) -> None:
        for part in (self.vision, self._grammars):
            if part:
                part.close()

    def warm_up_request(self) -> GenerationRequest:
        return GenerationRequest([[0]], SamplingParams(max_tokens=1))

    def sequences(
        self,
        request: GenerationRequest,
        sink: Sink,
        check_wanted: Callable[[], None] = always_wanted,
    ) -> list[Sequence]:
        """Slow work calls `check_wanted` often, which raises if the caller has left."""
        self._check(request)
        request = replace(
            request,
            sampling=request.sampling.with_defaults(self._defaults),
            clamps_max_tokens=request.clamps_max_tokens or self._options.clamp_max_tokens,
        )
        return [
            sequence
            for index in range(len(request.prompts))
            for sequence in self._choices_of(request, index, sink, check_wanted)
        ]

    def _choices_of(
        self, request: GenerationRequest, index: int, sink: Sink, check_wanted: Callable[[], None]
    ) -> Iterator[Sequence]:
        params, prompt = request.sampling, request.prompts[index]
        if isinstance(prompt, Chat):
            prompt = with_attachment_notes(
                prompt, takes_images=self.vision is not None, ignored=request.sender.ignored
            )
        encoded = self.encoder.encode(
            prompt,
            add_special_tokens=request.add_special_tokens,
            suffix=request.suffix,
            budget=self._budget(request, prompt),
            check_wanted=check_wanted,
        )
        max_tokens = self._max_tokens(request, encoded, prompt_field(prompt))
        scores_prompt = request.prompt_logprobs is not None
        if scores_prompt and request.score_from > len(encoded.ids) + 1:
            message = f"logprob_start_len is beyond the prompt's {len(encoded.ids)} tokens"
            raise RequestError(message, param="logprob_start_len")
        request.sender.allowance.hold_tokens(len(encoded.ids))
        returns_prompt = request.return_prompt or scores_prompt
        if returns_prompt:
            request.sender.allowance.hold_scores(
                request.n * _prompt_scores(request, len(encoded.ids))
            )
        grammar = self._grammar(request, prompt, encoded, check_wanted)
        if grammar:
            is_constrained = request.constraint is not None
            shape = replace(encoded.shape, tools=grammar.tools, is_constrained=is_constrained)
            encoded = replace(encoded, shape=shape)
        hints = self.template.ignored(prompt) if self.template and isinstance(prompt, Chat) else ()
        for name in (*hints, *(grammar.relaxed if grammar else ())):
            request.sender.ignored.add(name)
        ends = {*self._eos_ids, *(each for each in encoded.end_ids if each < self._vocabulary)}
        stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else ends)}
        text_of = self._text_maker(encoded, params, is_masked=grammar is not None)
        seed = request.seed_of(index)
        salt = request.cache_scope
        if self.vision and encoded.tiles:
            # Last, so that a request which is refused costs no encoding.
            media = self.vision.encode(encoded.ids, encoded.tiles, salt, check_wanted)
            encoded = replace(encoded, media=media, tiles=())
        features = encoded.media.features if encoded.media else ()
        hashes: list[bytes] = []
        for choice in range(request.n):
            mask = grammar.start() if grammar else None
            budget, key = self._thinking_budget(prompt, encoded), noise_key(seed, choice)
            context = SequenceContext(
                params,
                key,
                tuple(stop_ids),
                request.logprobs,
                request.prompt_logprobs,
                request.probe_ids,
                _allowed_tokens(mask, budget),
                encoded.media,
                suppressed_ids=self._suppressed_ids,
            )
            known = self._known_tokens(request, index * request.n + choice, max_tokens)
            score_from = _score_from(request, len(encoded.ids), known)
            listener = Choice(
                index * request.n + choice,
                encoded,
                context,
                self.tokenizer,
                sink,
                return_prompt=returns_prompt,
                score_from=score_from or 0,
                allowance=request.sender.allowance,
                text=text_of(key),
                mask=mask,
                budget=budget,
            )
            listener.catch_up(known, check_wanted)
            sequence = Sequence(
                encoded.ids,
                max_tokens,
                listener,
                context=context,
                client_id=request.sender.tenant,
                request_id=request.sender.request_id,
                awaits=mask.awaited if mask else None,
                salt=salt,
                media_hashes=[(each.positions[0], each.digest) for each in features],
                score_from=score_from,
                known=known,
                may_speculate=context.allowed_tokens is None,
            )
            # Here and once, so that the engine thread need not hash a long prompt for each choice.
            sequence.block_hashes = hashes[: len(encoded.ids) // BLOCK_SIZE]
            hashes = hash_full_blocks(sequence, BLOCK_SIZE)
            yield sequence

    def _known_tokens(self, request: GenerationRequest, index: int, max_tokens: int) -> list[int]:
        """The last one is generated again: it may be the one that ends the choice."""
        known = list(request.known_tokens[index]) if index < len(request.known_tokens) else []
        if len(known) > max_tokens:
            raise RequestError("resume has more tokens than the reply may have", param="resume")
        check_token_ids(known, self._vocabulary, "resume")
        request.sender.allowance.hold_tokens(len(known))
        return known[:-1]

    def _text_maker(
        self, prompt: EncodedPrompt, params: SamplingParams, *, is_masked: bool
    ) -> Callable[[int], ReplyText | None]:
        """From a choice's noise key, which also decides the ids of its calls."""
        if (tokenizer := self.tokenizer) is None:
            return lambda _: None
        read = self._markers if is_masked else tokenizer.added_within(prompt.shape.texts)
        roles = TokenRoles.of(tokenizer, params, frozenset(read))

        def text_of(key: int) -> ReplyText:
            seed = repr((key, prompt.ids)).encode() if prompt.shape.tool_format else b""
            return ReplyText(tokenizer, prompt, params, roles, seed, is_masked=is_masked)

        return text_of

    def _thinking_budget(self, prompt: Prompt, encoded: EncodedPrompt) -> ThinkingBudget | None:
        tokens = prompt.thinking_budget if isinstance(prompt, Chat) else None
        if tokens is None or not self.tokenizer or not (form := encoded.shape.reasoning_format):
            return None
        return ThinkingBudget(tokens, form.close, self.tokenizer, self._vocabulary)

    def _budget(self, request: GenerationRequest, prompt: Prompt) -> int | None:
        """The tokens that a chat may keep, if it is to be truncated."""
        options, params = self._options, request.sampling
        if not isinstance(prompt, Chat):
            return None
        if not (
            options.truncation.lower() == "auto" if prompt.truncate is None else prompt.truncate
        ):
            return None
        reply = params.max_tokens
        reserve = max(options.truncation_reserve, params.min_tokens)
        if reply is None:
            reply = reserve
        elif request.clamps_max_tokens:
            # Agents ask for more than a whole context, which must not cost them their history.
            reply = min(reply, max(reserve, self._context_length // 2))
        return max(0, self._context_length - reply - options.truncation_margin)

    def _grammar(
        self,
        request: GenerationRequest,
        prompt: Prompt,
        encoded: EncodedPrompt,
        check_wanted: Callable[[], None],
    ) -> Grammar | None:
        tools = prompt.tools if isinstance(prompt, Chat) else None
        if not (request.constraint or tools):
            return None
        if self._grammars is None:
            raise RequestError("structured output needs a tokenizer")
        for name in ("ignore_eos", "min_tokens"):
            if getattr(request.sampling, name):
                message = f"{name} cannot be honoured with tools or structured output"
                raise RequestError(message, param=name)
        return self._grammars.compile(
            request.constraint, tools, encoded.shape, request.sender.tenant, check_wanted
        )

    def _check(self, request: GenerationRequest) -> None:
        params = request.sampling
        if request.pooling:
            raise WrongTaskError(request.task)
        check_token_ids(params.logit_bias, self._vocabulary, "logit_bias")
        check_token_ids(params.stop_token_ids, self._vocabulary, "stop_token_ids")
        check_token_ids(request.probe_ids, self._vocabulary, "token_ids_logprob")
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(request, name)) is not None:
                check_number(name, count, 0, min(MAX_TOP_LOGPROBS, self._vocabulary), whole=True)
        if params.stop and self.tokenizer is None:
            raise RequestError("stop strings need a tokenizer; use stop_token_ids", param="stop")
        if request.suffix and request.return_prompt:
            raise RequestError("suffix cannot be combined with echo", param="suffix")

    def _max_tokens(self, request: GenerationRequest, prompt: EncodedPrompt, param: str) -> int:
        params, length = request.sampling, len(prompt.ids)
        room, wanted = self._context_length - length, params.max_tokens
        if wanted and request.clamps_max_tokens:
            wanted = max(1, min(wanted, room, self._cap or room))
        elif wanted is None:
            # A default yields to min_tokens and to the limits.
            default = request.default_max_tokens or self._default_max_tokens or room
            default = max(default, params.min_tokens)
            wanted = max(1, min(default, room, self._cap or room))
        if self._cap and wanted > self._cap:
            message = f"max_tokens is {wanted}, but max_tokens_cap allows at most {self._cap}"
            message += f". {_CLAMP_ADVICE}"
            raise RequestError(message, param="max_tokens")
        if wanted > room:
            detail = (
                f"you requested {length + wanted} tokens "
                f"({length} in the {param}, {wanted} in the completion)"
            )
            if room > 0:
                detail += f". {_CLAMP_ADVICE}"
                raise ContextLengthError(self._context_length, detail, "max_tokens")
            raise ContextLengthError(self._context_length, detail, param, length + wanted)
        if params.min_tokens > wanted:
            message = f"min_tokens is {params.min_tokens}, but at most {wanted} can be generated"
            raise RequestError(message, param="min_tokens")
        return wanted
