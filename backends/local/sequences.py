"""Checks a request against one model, and turns it into sequences for the scheduler."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from backends.chat.grammars.compiler import GrammarCompiler
from backends.chat.grammars.free_input import raw_ending
from backends.chat.grammars.masks import Grammar
from backends.chat.messages.attachment_notes import with_attachment_notes
from backends.chat.messages.files import has_files
from backends.chat.parsing.shape import ReplyShape
from backends.chat.templates.template import ChatTemplate
from backends.contract.checks import check_number, check_token_ids
from backends.contract.errors import RequestError, WrongTaskError
from backends.contract.request import MAX_TOP_LOGPROBS, Chat, GenerationRequest, Prompt
from backends.contract.sampling import SamplingParams
from backends.local.budget import ThinkingBudget
from backends.local.choice import Choice, Sink
from backends.local.decisions import DecisionBuilder
from backends.local.defaults import sampling_defaults, system_prompt_of
from backends.local.escaped_prompt import EscapedPrompt
from backends.local.expected_reply import ExpectedReply
from backends.local.guide import ReplyGuide
from backends.local.lengths import LengthRules
from backends.local.prompts import (
    EncodedPrompt,
    PromptPreparer,
    never_cancelled,
    prompt_field,
)
from backends.local.reply_text import ReplyText, TokenRoles
from backends.models.decision_settings import DecisionSettings
from backends.models.generation_config import suppressed_tokens
from backends.models.source import ModelSource
from backends.pdf.inlining import PdfInliner
from backends.pdf.reader import PdfReader
from backends.runtime.dry import DryPenalty
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext, noise_key
from backends.vision.features import Media
from backends.weights.lora.factors import PackedAdapter, with_digest
from scheduler.cache.hashing import hash_full_blocks
from scheduler.config import BLOCK_SIZE, SchedulerConfig
from scheduler.sequence import Sequence

if TYPE_CHECKING:
    from backends.vision.model import Vision
    from backends.vision.tiles import Tile
    from backends.vision.tower import Tower


def _open_vision(tower: Tower, options: LocalOptions) -> Vision:
    from backends.vision.model import Vision

    return Vision(tower, options.media, options.allowed_local_media_path)


@dataclass(frozen=True)
class _PreparedPrompt:
    """All that the choices of one prompt share."""

    encoded: EncodedPrompt
    max_tokens: int
    seed: int
    cache_scope: bytes
    stop_ids: tuple[int, ...]
    grammar: Grammar | None
    # None without a tokenizer.
    token_roles: TokenRoles | None
    thinking_budget: int | None
    escaped: EscapedPrompt | None
    dry: DryPenalty | None


class SequenceBuilder:
    """Builds the sequences of requests to a model that generates."""

    def __init__(
        self,
        source: ModelSource,
        options: LocalOptions,
        vocabulary: int,
        context_length: int,
        tower: Tower | None,
        scheduling: SchedulerConfig,
    ) -> None:
        self.tokenizer = source.tokenizer
        self.adapter: PackedAdapter | None = None
        self.vision = _open_vision(tower, options) if tower else None
        self._pdfs = PdfReader(options.media, options.allowed_local_media_path)
        has_whole_runs = source.vision and source.vision.longest_run(source.config)
        # The most tokens of a tile, if no step may cut one.
        self._most_tile_tokens = scheduling.max_num_batched_tokens if has_whole_runs else None
        self.template: ChatTemplate | None = None
        self._grammars: GrammarCompiler | None = None
        self._marker_ids: frozenset[int] = frozenset()
        self._vocabulary = vocabulary
        self._drafts_by_lookup = options.speculation
        self._defaults = sampling_defaults(source, options)
        self._eos_ids = frozenset(token for token in source.eos_ids if 0 <= token < vocabulary)
        suppressed = suppressed_tokens(source.generation_config)
        self._suppressed_ids = sorted(token for token in suppressed if 0 <= token < vocabulary)
        default_max_tokens = source.generation_config.get("max_new_tokens")
        self._lengths = LengthRules(options, context_length, default_max_tokens)
        if self.tokenizer:
            self.template = ChatTemplate(
                self.tokenizer,
                options.default_chat_template_kwargs,
                self.vision.part_types if self.vision else None,
                system_prompt_of(source, options),
                source.opening_messages,
                source.projector.markers if source.projector else None,
            )
            self._marker_ids = self.template.marker_ids
            self._grammars = GrammarCompiler(
                self.tokenizer,
                vocabulary,
                self._eos_ids,
                max_bytes=options.grammar_bytes,
                max_seconds=options.grammar_seconds,
                marker_ids=self._marker_ids,
            )
        self.preparer = PromptPreparer(
            self.tokenizer, self.template, vocabulary, context_length, self.vision
        )
        self._decisions: DecisionBuilder | None = None
        if self.template:
            self._decisions = DecisionBuilder(
                self.template,
                self.preparer,
                source.decisions or DecisionSettings(),
                vocabulary=vocabulary,
                context_length=context_length,
                shares_prefixes=scheduling.enable_prefix_caching,
            )

    def close(self) -> None:
        self._pdfs.close()
        if self.vision:
            self.vision.close()
        if self._grammars:
            self._grammars.close()

    def warm_up_request(self) -> GenerationRequest:
        return GenerationRequest([[0]], SamplingParams(max_tokens=1))

    def sequences(
        self,
        request: GenerationRequest,
        sink: Sink,
        raise_if_cancelled: Callable[[], None] = never_cancelled,
    ) -> list[Sequence]:
        """Return a sequence for each choice, whose deltas will go to `sink`.

        Slow work runs `raise_if_cancelled` often, which raises if the client has left.
        """
        if request.decision:
            return self._questions(request, sink, raise_if_cancelled)
        self._check(request)
        request = replace(request, sampling=request.sampling.with_defaults(self._defaults))
        sequences = []
        for prompt_index in range(len(request.prompts)):
            prepared = self._prepare(request, prompt_index, raise_if_cancelled)
            prompt_blocks = len(prepared.encoded.ids) // BLOCK_SIZE
            hashes: list[bytes] = []
            for choice in range(request.n):
                index = prompt_index * request.n + choice
                sequence = self._sequence(request, prepared, index, sink, raise_if_cancelled)
                # Here and once, so that the engine thread need not hash a prompt for each choice.
                sequence.block_hashes = hashes[:prompt_blocks]
                hashes = hash_full_blocks(sequence, BLOCK_SIZE)
                sequences.append(sequence)
        return sequences

    def with_pdfs_read(
        self, chat: Chat, request: GenerationRequest, raise_if_cancelled: Callable[[], None]
    ) -> Chat:
        """Return one of a request's chats with the pages of its PDFs in their place."""
        if not has_files(chat.messages):
            return chat
        takes_images = self.vision is not None
        inliner = PdfInliner(self._pdfs, request, raise_if_cancelled, takes_images=takes_images)
        return inliner.inline(chat)

    def _questions(
        self, request: GenerationRequest, sink: Sink, raise_if_cancelled: Callable[[], None]
    ) -> list[Sequence]:
        if self._decisions is None:
            raise RequestError("questions need a tokenizer")
        [chat] = request.prompts
        assert isinstance(chat, Chat)
        chat = self.with_pdfs_read(chat, request, raise_if_cancelled)
        encode_media = partial(self._media, request, raise_if_cancelled)
        return self._decisions.sequences(
            request, chat, self.adapter, encode_media, sink, raise_if_cancelled
        )

    def _prepare(
        self, request: GenerationRequest, prompt_index: int, raise_if_cancelled: Callable[[], None]
    ) -> _PreparedPrompt:
        """Tokenize one prompt, check it, compile its grammar and encode its media."""
        prompt = request.prompts[prompt_index]
        ignored = request.sender.ignored
        if isinstance(prompt, Chat):
            prompt = self.with_pdfs_read(prompt, request, raise_if_cancelled)
            takes_images = self.vision is not None
            prompt = with_attachment_notes(prompt, takes_images=takes_images, ignored=ignored)
        encoded = self.preparer.encode(
            prompt,
            add_special_tokens=request.add_special_tokens,
            suffix=request.suffix if request.suffix or request.always_infills else None,
            other_files=request.other_files,
            budget=self._lengths.truncation_budget(request, prompt),
            raise_if_cancelled=raise_if_cancelled,
        )
        max_tokens = self._lengths.max_tokens(request, len(encoded.ids), prompt_field(prompt))
        _hold_prompt(request, len(encoded.ids))

        grammar = self._grammar(request, prompt, encoded, raise_if_cancelled)
        if self.template and isinstance(prompt, Chat):
            for name in self.template.ignored(prompt):
                ignored.add(name)
        if grammar:
            for name in grammar.relaxed:
                ignored.add(name)
            is_constrained = request.constraint is not None
            shape = replace(encoded.shape, tools=grammar.tools, is_constrained=is_constrained)
            encoded = replace(encoded, shape=shape)

        escaped = None
        if self.tokenizer and self._drafts_by_lookup and _escapes_strings(request, encoded.shape):
            escaped = EscapedPrompt(self.tokenizer, encoded.ids)

        dry = None
        if "dry_multiplier" in request.sampling.llama_cpp_samplers:
            token_bytes = self.tokenizer.token_bytes if self.tokenizer else None
            dry = DryPenalty(request.sampling, token_bytes)

        # Last, so that a request which is refused costs no encoding.
        if encoded.tiles:
            media = self._media(request, raise_if_cancelled, encoded)
            encoded = replace(encoded, media=media, tiles=())
            if media.position_offset > 0:
                # A long video takes more of the context's positions than it has tokens.
                length = len(encoded.ids) + media.position_offset
                max_tokens = self._lengths.max_tokens(request, length, "messages")
        return _PreparedPrompt(
            encoded=encoded,
            max_tokens=max_tokens,
            seed=request.seed_of(prompt_index),
            cache_scope=with_digest(request.cache_scope, self.adapter),
            stop_ids=self._stop_ids(request.sampling, encoded),
            grammar=grammar,
            token_roles=self._token_roles(request.sampling, encoded, is_masked=grammar is not None),
            thinking_budget=prompt.thinking_budget if isinstance(prompt, Chat) else None,
            escaped=escaped,
            dry=dry,
        )

    def _media(
        self,
        request: GenerationRequest,
        raise_if_cancelled: Callable[[], None],
        encoded: EncodedPrompt,
    ) -> Media:
        """Run the tower on a prompt's tiles."""
        assert self.vision is not None
        self._check_tiles(encoded.tiles)
        scope = request.cache_scope
        return self.vision.encode(encoded.ids, encoded.tiles, scope, raise_if_cancelled)

    def _check_tiles(self, tiles: Iterable[Tile]) -> None:
        tokens = max(tile.tokens for tile in tiles)
        if self._most_tile_tokens and tokens > self._most_tile_tokens:
            raise RequestError(
                f"this model computes a picture's {tokens} tokens in one step, and a step has "
                f"at most {self._most_tile_tokens} (max_num_batched_tokens)",
                param="messages",
            )

    def _sequence(
        self,
        request: GenerationRequest,
        prepared: _PreparedPrompt,
        index: int,
        sink: Sink,
        raise_if_cancelled: Callable[[], None],
    ) -> Sequence:
        """Build the sequence of the choice with this index."""
        encoded = prepared.encoded
        key = noise_key(prepared.seed, index % request.n)
        mask = prepared.grammar.start() if prepared.grammar else None
        budget = self._thinking_budget(prepared)
        text = self._reply_text(request.sampling, prepared, key)
        guide = ReplyGuide(text, mask, budget) if text and (mask or budget) else None
        context = SequenceContext(
            request.sampling,
            key,
            stop_ids=prepared.stop_ids,
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            probe_ids=request.probe_ids,
            allowed_tokens=guide.allowed if guide else None,
            media=encoded.media,
            adapter=self.adapter,
            suppressed_ids=self._suppressed_ids,
            dry=prepared.dry,
        )
        known = self._known_tokens(request, index, prepared.max_tokens)
        if context.processes_logprobs:
            # Given tokens are scored like a prompt's, which is raw. The seed draws them again.
            known = []
        score_from = _score_from(request, len(encoded.ids), known)
        listener = Choice(
            index,
            encoded,
            context,
            self.tokenizer,
            sink,
            return_prompt=_returns_prompt(request),
            score_from=score_from or 0,
            allowance=request.sender.allowance,
            text=text,
            guide=guide,
        )
        listener.catch_up(known, raise_if_cancelled)
        expected = None
        if self.tokenizer and index < len(request.expected_texts):
            texts = request.expected_texts[index]
            expected = ExpectedReply(self.tokenizer, texts, len(encoded.ids)).draft
        features = encoded.media.features if encoded.media else ()
        return Sequence(
            encoded.ids,
            prepared.max_tokens,
            listener,
            context=context,
            tenant=request.sender.tenant,
            request_id=request.sender.request_id,
            awaits=mask.awaited if mask else None,
            salt=prepared.cache_scope,
            media_hashes=[(image.positions[0], image.digest) for image in features],
            whole_runs=encoded.media.whole_runs if encoded.media else (),
            score_from=score_from,
            known=known,
            guide=guide,
            lookup=prepared.escaped.find if prepared.escaped else None,
            expected=expected,
            may_run_ahead=prepared.dry is None,
        )

    def _stop_ids(self, params: SamplingParams, encoded: EncodedPrompt) -> tuple[int, ...]:
        stop_ids = set(params.stop_token_ids)
        if not params.ignore_eos:
            stop_ids |= self._eos_ids
            stop_ids |= {token for token in encoded.end_ids if token < self._vocabulary}
        return tuple(stop_ids)

    def _known_tokens(self, request: GenerationRequest, index: int, max_tokens: int) -> list[int]:
        """Return the tokens of an earlier run that a choice takes as given."""
        known = list(request.known_tokens[index]) if index < len(request.known_tokens) else []
        if len(known) > max_tokens:
            raise RequestError("resume has more tokens than the reply may have", param="resume")
        check_token_ids(known, self._vocabulary, "resume")
        request.sender.allowance.hold_tokens(len(known))
        # The last one is generated again: it may be the one that ends the choice.
        return known[:-1]

    def _token_roles(
        self, params: SamplingParams, encoded: EncodedPrompt, *, is_masked: bool
    ) -> TokenRoles | None:
        if self.tokenizer is None:
            return None
        markers = self._marker_ids
        if not is_masked:
            markers = frozenset(self.tokenizer.added_within(encoded.shape.texts))
        return TokenRoles.of(self.tokenizer, params, markers)

    def _reply_text(
        self, params: SamplingParams, prepared: _PreparedPrompt, key: int
    ) -> ReplyText | None:
        if self.tokenizer is None or prepared.token_roles is None:
            return None
        encoded = prepared.encoded
        # The choice's noise key also decides the ids of its tool calls.
        id_seed = repr((key, encoded.ids)).encode() if encoded.shape.tool_format else b""
        is_masked = prepared.grammar is not None
        return ReplyText(
            self.tokenizer, encoded, params, prepared.token_roles, id_seed, is_masked=is_masked
        )

    def _thinking_budget(self, prepared: _PreparedPrompt) -> ThinkingBudget | None:
        tokens = prepared.thinking_budget
        reasoning_format = prepared.encoded.shape.reasoning_format
        if tokens is None or self.tokenizer is None or reasoning_format is None:
            return None
        return ThinkingBudget(tokens, reasoning_format.close, self.tokenizer, self._vocabulary)

    def _grammar(
        self,
        request: GenerationRequest,
        prompt: Prompt,
        encoded: EncodedPrompt,
        raise_if_cancelled: Callable[[], None],
    ) -> Grammar | None:
        """Compile the grammar for the request's constraint and the prompt's tools, if any."""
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
            request.constraint, tools, encoded.shape, request.sender.tenant, raise_if_cancelled
        )

    def _check(self, request: GenerationRequest) -> None:
        """Refuse what this model cannot do with any prompt."""
        params = request.sampling
        if request.task != "generate":
            raise WrongTaskError(request.task)
        check_token_ids(params.logit_bias, self._vocabulary, "logit_bias")
        check_token_ids(params.stop_token_ids, self._vocabulary, "stop_token_ids")
        check_token_ids(request.probe_ids, self._vocabulary, "token_ids_logprob")
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(request, name)
            if count is not None:
                check_number(name, count, 0, min(MAX_TOP_LOGPROBS, self._vocabulary), whole=True)
        if params.stop and self.tokenizer is None:
            raise RequestError("stop strings need a tokenizer; use stop_token_ids", param="stop")
        if request.suffix and request.return_prompt:
            raise RequestError("suffix cannot be combined with echo", param="suffix")


def _returns_prompt(request: GenerationRequest) -> bool:
    return request.return_prompt or request.prompt_logprobs is not None


def _hold_prompt(request: GenerationRequest, length: int) -> None:
    """Count a prompt's tokens, and the scores that its choices will return for them."""
    scores = length
    if request.prompt_logprobs is not None:
        if request.score_from > length + 1:
            message = f"logprob_start_len is beyond the prompt's {length} tokens"
            raise RequestError(message, param="logprob_start_len")
        scored_tokens = max(0, length - request.score_from)
        scores += scored_tokens * (request.prompt_logprobs + len(request.probe_ids))
    request.sender.allowance.hold_tokens(length)
    if _returns_prompt(request):
        request.sender.allowance.hold_scores(request.n * scores)


def _score_from(request: GenerationRequest, prompt_length: int, known: list[int]) -> int | None:
    """Return the index of the first given token that needs a logprob, if any does."""
    if request.prompt_logprobs is not None:
        return min(request.score_from, prompt_length)
    if known and request.logprobs is not None:
        return prompt_length
    return None


def _escapes_strings(request: GenerationRequest, shape: ReplyShape) -> bool:
    """Tell whether a reply may have strings with JSON's escapes."""
    if request.constraint and request.constraint.kind == "json":
        return True
    return shape.tool_format is not None and raw_ending(shape.tool_format) is None
