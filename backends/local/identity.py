"""Computes the parts of a local model's identity. Names and paths do not count."""

from __future__ import annotations

from dataclasses import asdict, fields
from typing import Any

from backends.contract.identity import WEIGHTS, digest_of
from backends.contract.sampling import NEUTRAL, TUNING_FIELDS
from backends.local.defaults import sampling_defaults, system_prompt_of
from backends.models.source import ModelSource
from backends.runtime.options import LocalOptions
from backends.text.tokenizer import Tokenizer

# Raise it when the same files and settings come to give another prompt, mask or parsed reply.
RULES_VERSION = 2

# A setting counts unless it is listed here, so a new one cannot be forgotten.
_CHANGES_NO_REPLY = {
    "threads",
    "instruction_set",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_waiting",
    "kv_cache_memory",
    "kv_cache_dir",
    "kv_cache_dir_size",
    "gpu_memory_utilization",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "logits_chunk_size",
    "enforce_eager",
    "speculation",
    "draft_model",
    "cpu_fallback",
    "watchdog_seconds",
    "download",
    "grammar_bytes",
    "grammar_seconds",
    "allowed_local_media_path",
    "trust_remote_code",
    "earlier_cache_bytes",
    "longest_run",
    "weight_version",
}
# These count by what they resolve to, in the fingerprint or in a part of their own.
_COUNTED_ELSEWHERE = {
    "model",
    "revision",
    "base_model",
    "updated_weights",
    "updated_state",
    "mmproj",
    "task",
    "skip_tokenizer_init",
    "max_model_len",
    "device",
    "dtype",
    "quantization",
    "activation_bits",
    "kv_cache_dtype",
    "tensor_parallel_size",
    "chat_template",
    "default_chat_template_kwargs",
    "sampling",
    "logprobs_mode",
    "system_prompt",
    "media",
}
# Keys of a generation config that only say who wrote it.
_PROVENANCE = ("transformers_version", "_from_model_config", "_commit_hash")


def identity_parts(
    source: ModelSource,
    options: LocalOptions,
    wanted_context_length: int,
    weights_digest: str,
    tower_fingerprint: str | None = None,
    projector_digest: str | None = None,
) -> dict[str, str]:
    """Return a digest for each part, so that an operator can see where two models differ."""
    parts: dict[str, Any] = {
        "rules": RULES_VERSION,
        # Not the one that it got: free memory may shorten it by another amount at each start.
        "context_length": wanted_context_length,
        "settings": _other_settings(options),
    }
    if source.tokenizer:
        parts["tokenizer"] = _tokenizer(source.tokenizer)
        parts["template"] = _template(source.tokenizer, options)
    if source.retrieval:
        parts["retrieval"] = asdict(source.retrieval)
    elif source.speech:
        parts["speech"] = source.generation_config
    else:
        parts["generation"] = _generation(source, options)
        parts["system_prompt"] = system_prompt_of(source, options)
        parts["pdfs"] = _pdf_limits(options)
    if source.decisions:
        parts["decisions"] = asdict(source.decisions)
    if source.opening_messages:
        parts["opening_messages"] = source.opening_messages
    if tower_fingerprint:
        parts["images"] = _images(source, options, tower_fingerprint)
    if projector_digest:
        parts["projector"] = projector_digest
    return {WEIGHTS: weights_digest} | {name: digest_of(part) for name, part in parts.items()}


def _other_settings(options: LocalOptions) -> dict[str, Any]:
    names = {setting.name for setting in fields(options)} - _CHANGES_NO_REPLY - _COUNTED_ELSEWHERE
    return {name: getattr(options, name) for name in names}


def _tokenizer(tokenizer: Tokenizer) -> dict[str, Any]:
    """Describe it as loaded, since transformers may build another than its files spell out."""
    return {
        "pipeline": tokenizer.fast.to_str(),
        "special_tokens": tokenizer.pretrained.special_tokens_map,
    }


def _template(tokenizer: Tokenizer, options: LocalOptions) -> dict[str, Any]:
    return {
        "chat": tokenizer.pretrained.chat_template,
        "response": getattr(tokenizer.pretrained, "response_template", None),
        "variables": options.default_chat_template_kwargs,
    }


def _generation(source: ModelSource, options: LocalOptions) -> dict[str, Any]:
    resolved = (*TUNING_FIELDS, "do_sample", "stop_strings", "eos_token_id", *_PROVENANCE)
    config = source.generation_config
    sampling = asdict(sampling_defaults(source, options).with_defaults(NEUTRAL))
    # A temperature of 1 is one of 1.0.
    numbers = {name: float(sampling[name]) for name in TUNING_FIELDS if sampling[name] is not None}
    return {
        "sampling": sampling | numbers,
        "end_tokens": sorted(source.eos_ids),
        "others": {key: value for key, value in config.items() if key not in resolved},
    }


def _pdf_limits(options: LocalOptions) -> list[int]:
    """Return the limits that decide which of a history's PDFs become notes."""
    media = options.media
    return [media.pdfs, media.pdf_bytes, media.pdf_pages, media.pdf_text_bytes]


def _images(source: ModelSource, options: LocalOptions, tower_fingerprint: str) -> dict[str, Any]:
    media = options.media
    return {
        "tower": tower_fingerprint,
        "processors": source.processor_configs,
        # They decide which frames are seen, and which turns a truncated chat keeps.
        "limits": [media.video_frames, media.images, media.videos],
    }
