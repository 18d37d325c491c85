"""A command with many settings: its help is in groups, and it knows other servers' spellings."""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand, TyperOption

from gateway.cli.spellings import respelled

GROUPS = {
    "Model": (
        "served_model_name",
        "revision",
        "download",
        "base_model",
        "mmproj",
        "task",
        "quantization",
        "trust_remote_code",
        "allowed_local_media_path",
        "embed_token_ids",
    ),
    "Adapters and training": ("lora_modules", "lora_dir", "weight_version"),
    "Replies": (
        "max_model_len",
        "max_tokens_cap",
        "clamp_max_tokens",
        "truncation",
        "sampling",
        "logprobs_mode",
        "top_logprobs",
        "system_prompt",
        "chat_template",
        "default_chat_template_kwargs",
    ),
    "Listening and access": (
        "host",
        "port",
        "api_key",
        "api_key_file",
        "open_metrics",
        "allowed_hosts",
        "allowed_origins",
        "allow_pull",
    ),
    "Memory": (
        "lazy",
        "keep_alive",
        "memory_limit",
        "kv_cache_memory",
        "kv_cache_dtype",
        "kv_cache_dir",
        "kv_cache_dir_size",
        "enable_prefix_caching",
    ),
    "Hardware": (
        "device",
        "threads",
        "instruction_set",
        "dtype",
        "activation_bits",
        "gpu_memory_utilization",
        "enforce_eager",
        "cpu_fallback",
        "tensor_parallel_size",
    ),
    "Batching": (
        "max_num_seqs",
        "max_num_batched_tokens",
        "max_waiting",
        "enable_chunked_prefill",
        "logits_chunk_size",
        "speculation",
        "draft_model",
    ),
    "Streams": (
        "ping_seconds",
        "session_db",
        "session_idle_seconds",
        "session_keep_seconds",
        "session_total_bytes",
    ),
    "Stored responses and thoughts": (
        "state_dir",
        "store_responses",
        "response_keep_days",
        "response_total_bytes",
        "file_total_bytes",
        "thought_secret",
    ),
    "Operations": ("enable_log_requests", "log_format", "drain_seconds", "watchdog_seconds"),
}
_FLAG_COLUMN = 36


class SettingsCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: dict[str, TyperOption] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperOption):
                options |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], parameter)
        return super().parse_args(ctx, respelled(args, options))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {
            parameter.name: parameter.get_help_record(ctx) for parameter in self.get_params(ctx)
        }
        groups = {}
        for title, names in GROUPS.items():
            groups[title] = [rows.pop(name) for name in names if name in rows]
        groups = {"Arguments and options": list(rows.values()), **groups}
        for title, group in groups.items():
            if group:
                with formatter.section(title):
                    formatter.write_dl(group, col_max=_FLAG_COLUMN)
