"""Settings of a local backend. Each is a config key and, if it has help, a flag and a variable."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from backends.contract.errors import RequestError, StartupError
from backends.contract.sampling import LOGPROBS_MODES, RAW_LOGPROBS, TUNING_FIELDS, SamplingParams
from backends.contract.settings import check_choice, check_minimums, limit, naming_setting, setting
from backends.contract.sizes import parse_size
from backends.contract.tasks import TASKS_OF_KIND
from backends.vision.limits import MediaLimits

FIRST_WEIGHT_VERSION = "0"
DEVICES = ("auto", "cpu", "cuda")
DTYPES = ("auto", "bfloat16", "float16", "float32")
QUANTIZATIONS = ("q8_0", "q6_k", "q4_k_m", "q4_0")


@dataclass(frozen=True)
class LocalOptions:
    model: str
    device: str = setting("auto", "Where the model runs: auto, cpu or cuda.")
    threads: int | None = setting(None, "Compute threads. Default: the usable cores.", at_least=1)
    max_model_len: int | None = setting(None, "Context length. Default: the model's.", at_least=2)
    max_num_seqs: int = setting(128, "Sequences that run at once.", at_least=1)
    max_num_batched_tokens: int | None = setting(None, "Tokens in one step.", at_least=1)
    max_waiting: int = setting(512, "Sequences that may wait; more get 429.", at_least=1)
    kv_cache_memory: int | str | None = setting(None, "Size of the KV cache, such as 2GiB.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV cache of shared prefixes.")
    enable_chunked_prefill: bool = setting(True, "Spread long prompts over several steps.")
    logits_chunk_size: int = setting(128, "Rows of logits computed at once.", at_least=1)
    max_tokens_cap: int | None = setting(None, "The most tokens in a reply.", at_least=1)
    clamp_max_tokens: bool = setting(True, "Lower a max_tokens that does not fit; do not refuse.")
    trust_remote_code: bool = setting(False, "Run Python code that comes with the model.")
    quantization: str | None = setting(None, "Quantise on load: q8_0, q6_k, q4_k_m or q4_0.")
    activation_bits: int = setting(8, "Least bits of activations for quantised weights: 8 or 16.")
    dtype: str = setting("auto", "Of matrix inputs: bfloat16 or float32, or on a GPU float16.")
    gpu_memory_utilization: float = setting(0.9, "The share of a GPU to use.", at_least=0.01)
    enforce_eager: bool = setting(False, "Do not capture CUDA graphs.")
    cpu_fallback: bool = setting(False, "Carry on with the CPU if the GPU fails.")
    tensor_parallel_size: int = setting(1, "Processes that share each layer.", at_least=1)
    chat_template: str | None = setting(None, "A Jinja or JSON file to use as the chat template.")
    speculation: bool = setting(True, "Draft tokens ahead and verify them; output is unchanged.")
    draft_model: str | None = setting(None, "A small model that drafts, or self for a 4-bit copy.")
    truncation: str = setting("disabled", "auto drops the oldest turns of a chat that is too long.")
    truncation_reserve: int = limit(256)
    truncation_margin: int = limit(16, 0)
    allowed_local_media_path: str | None = setting(None, "A folder that file: URLs may name.")
    media: MediaLimits = field(default_factory=MediaLimits)
    grammar_bytes: int = limit(256 << 10)
    grammar_seconds: float = limit(5.0, 0.001)
    watchdog_seconds: float = setting(120.0, "Fail health if a step takes longer.", at_least=0.1)
    revision: str | None = setting(None, "A branch, tag or commit of a model on the hub.")
    task: str = setting("auto", "Such as embed, rerank or classify. Default: the model's.")
    kv_cache_dtype: str = setting("auto", "On a CPU, int8 halves the cache, and rounds it more.")
    instruction_set: str | None = setting(
        None, "Such as avx2. Default: the best that this CPU has."
    )
    skip_tokenizer_init: bool = False
    sampling: dict[str, int | float] = field(
        default_factory=dict, metadata={"help": 'Defaults as JSON, such as {"temperature": 0.7}.'}
    )
    default_chat_template_kwargs: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "JSON variables for the chat template."}
    )
    kv_cache_dir: str | None = setting(None, "A folder that keeps cached prompts across restarts.")
    kv_cache_dir_size: int | str = setting("16GiB", "The most that kv_cache_dir may hold.")
    base_model: str | None = setting(None, "An adapter's base. Default: the one that it names.")
    system_prompt: str | None = setting(None, "For chats that come without one.")
    download: bool = setting(True, "Fetch a model from the hub if it is missing or has changed.")
    mmproj: str | None = setting(None, "A GGUF model's projector, or none to serve only text.")
    logprobs_mode: str = setting(RAW_LOGPROBS, "Or processed_logprobs: those after all samplers.")
    weight_version: str | None = setting(None, "A name for the weights, which replies then give.")
    # No setting: the size of the cache that this model had before a reload.
    earlier_cache_bytes: int = field(default=0, metadata={"is_internal": True})
    # Nor is this: the most tokens of a picture that the model must compute in one step.
    longest_run: int = field(default=0, metadata={"is_internal": True})
    # Nor this: a folder whose weights have replaced the model's own.
    updated_weights: str | None = field(default=None, metadata={"is_internal": True})
    # Nor this: their `state_of_weights`, if no other weights may be read from there.
    updated_state: str | None = field(default=None, metadata={"is_internal": True})

    def __post_init__(self) -> None:
        check_minimums(self)
        check_choice("device", self.device, DEVICES)
        check_choice("task", self.task, ("auto", *TASKS_OF_KIND))
        check_choice("truncation", self.truncation, ("auto", "disabled"))
        check_choice("dtype", self.dtype, DTYPES)
        check_choice("kv_cache_dtype", self.kv_cache_dtype, ("auto", "int8"))
        check_choice("quantization", self.quantization, QUANTIZATIONS)
        check_choice("activation_bits", str(self.activation_bits), ("8", "16"))
        check_choice("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)
        if self.gpu_memory_utilization > 1:
            raise StartupError("gpu_memory_utilization must be at most 1")
        if self.draft_model and not self.speculation:
            raise StartupError("a draft model needs speculation")
        for name in self.sampling:
            check_choice("a key of sampling", name, TUNING_FIELDS)
        try:
            SamplingParams(**self.sampling_overrides)
        except RequestError as error:
            raise StartupError(f"sampling.{error}") from error
        for name in ("kv_cache_memory", "kv_cache_dir_size"):
            with naming_setting(name):
                parse_size(getattr(self, name) or 0)

    @property
    def sampling_overrides(self) -> dict[str, Any]:
        return {name.lower(): value for name, value in self.sampling.items()}

    @property
    def kv_cache_bytes(self) -> int | None:
        return None if self.kv_cache_memory is None else parse_size(self.kv_cache_memory)
