"""Small models that see, in sizes that llama.cpp takes, and their GGUF pairs."""

import json
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.models.gguf_export import as_gguf_pair
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.vision.processor import CLIP_COLOURS
from backends.weights.gguf.reader import GgufFile
from backends.weights.gguf.writer import write_all, write_gguf
from backends.weights.tensors import from_floats
from tests.support.families import DELTA, FULL, SLIDING
from tests.support.local import load, run
from tests.support.models import perturb
from tests.support.pictures import image_part, user
from tests.support.stand_in import write_stand_in
from tests.support.towers import config_of

VOCABULARY = 448
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_TOWER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
_COLOURS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.6, 0.7]}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}MARKER{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
# The same, for Ollama.
GO_TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)


@dataclass(frozen=True)
class Case:
    model_type: str
    text: dict
    vision: dict
    processor: dict
    # By the config's name for their id.
    placeholders: dict
    delimiters: tuple
    marker: str
    # The width and height of a picture that neither tidemill nor llama.cpp resizes.
    size: tuple
    settings: dict = field(default_factory=dict)
    video_processor: dict = field(default_factory=dict)


def _qwen(model_type, text, vision):
    return Case(
        model_type,
        text,
        _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64} | vision,
        _COLOURS | {"size": {"shortest_edge": 256, "longest_edge": 1 << 16}},
        {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"},
        ("<|vision_start|>", "<|vision_end|>"),
        "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>",
        (48, 48),
        video_processor=_COLOURS | {"size": {"shortest_edge": 4096, "longest_edge": 25165824}},
    )


def _rope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


# Rounding tips a router's near ties, so all experts take part.
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_HYBRID = DELTA | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_HYBRID |= _rope(3, 3, 2, partial_rotary_factor=0.5) | {"linear_num_value_heads": 2}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
_DEEPSTACK = {"num_position_embeddings": 144, "deepstack_visual_indexes": [1, 2]}
_NO_DEEPSTACK = _DEEPSTACK | {"deepstack_visual_indexes": []}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0}
_YARN |= {"original_max_position_embeddings": 1024}
# llama.cpp lets a picture's tokens see each other in every layer, and transformers only in those
# with a window. In the last layer that makes no difference.
_GEMMA = {"sliding_window": 512, "layer_types": [SLIDING] * 5 + [FULL], "num_hidden_layers": 6}
_GEMMA4 = Case(
    "gemma4",
    _GEMMA
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "pad_token_id": 0}
    | {"use_bidirectional_attention": "vision"},
    _TOWER
    | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    | {"position_embedding_size": 3360, "use_clipped_linears": True, "standardize": True},
    {"patch_size": 4, "do_normalize": False},
    {"image_token_id": "<|image|>", "video_token_id": "<|video|>"},
    ("<|image>", "<image|>"),
    "<|{{ part.type }}|>",
    (240, 168),
)
_MISTRAL = Case(
    "mistral3",
    {"model_type": "mistral", "sliding_window": None},
    _SIGLIP | {"model_type": "pixtral", "hidden_act": "silu", "image_size": 96},
    CLIP_COLOURS | {"size": {"longest_edge": 96}},
    {"image_token_index": "[IMG]"},
    ("[IMG_BREAK]", "[IMG_END]"),
    "[IMG]",
    (48, 32),
)
_QWEN25_TOWER = {"patch_size": 14, "fullatt_block_indexes": [1], "tokens_per_second": 2}
CASES = {
    "gemma3": Case(
        "gemma3",
        _GEMMA | {"query_pre_attn_scalar": 32},
        _SIGLIP | {"vision_use_head": False},
        {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"height": 32, "width": 32}},
        {"image_token_index": "<image_soft_token>"},
        ("<start_of_image>", "<end_of_image>"),
        "<start_of_image>",
        (32, 32),
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": _GEMMA4,
    "gemma4 with an embedding for each layer": replace(
        _GEMMA4,
        text=_GEMMA4.text
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
        | {"use_bidirectional_attention": None},
        vision=_GEMMA4.vision | {"use_clipped_linears": False, "standardize": False},
    ),
    "gemma4_unified": replace(
        _GEMMA4,
        model_type="gemma4_unified",
        vision={"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96},
    ),
    "mistral3": _MISTRAL,
    "ministral3": replace(
        _MISTRAL,
        text={"model_type": "ministral3", "rope_parameters": _YARN, "sliding_window": None},
        settings={"multimodal_projector_bias": True},
    ),
    "qwen2_5_vl": replace(
        _qwen("qwen2_5_vl", _rope(2, 3, 3) | {"head_dim": 16}, _QWEN25_TOWER),
        processor=CLIP_COLOURS | {"min_pixels": 3136, "max_pixels": 12845056},
        size=(168, 140),
        video_processor={},
    ),
    "idefics3": Case(
        "idefics3",
        {"model_type": "llama"},
        _SIGLIP,
        _COLOURS | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        {"image_token_id": "<image>"},
        (
            "<fake_token_around_image>",
            "<global-img>",
            "\n\n",
            *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
        ),
        "<image>",
        (64, 64),
        {"scale_factor": 2, "pad_token_id": None},
    ),
    "qwen3_vl": _qwen("qwen3_vl", _rope(6, 5, 5), _DEEPSTACK),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", _rope(6, 5, 5) | _EXPERTS, _DEEPSTACK),
    "qwen3_5": _qwen("qwen3_5", _HYBRID, _NO_DEEPSTACK),
    "qwen3_5_moe": _qwen("qwen3_5_moe", _HYBRID | _SHARED_EXPERT, _NO_DEEPSTACK),
}


def write_safetensors(folder, name, seed=0):
    import torch
    from transformers import AutoModelForImageTextToText

    case = CASES[name]
    markers = (*case.delimiters, *case.placeholders.values())
    tokenizer = write_stand_in(folder, _TEMPLATE.replace("MARKER", case.marker), markers)
    (folder / "stand-in.json").unlink()
    ids = {key: tokenizer.convert_tokens_to_ids(text) for key, text in case.placeholders.items()}
    settings = {"text_config": _TEXT | case.text, "vision_config": case.vision}
    config = config_of(case.model_type, settings | case.settings | ids)
    torch.manual_seed(seed)
    model = perturb(AutoModelForImageTextToText.from_config(config))
    for name, buffer in model.named_buffers():
        # llama.cpp clips an input in place, so all layers that read one must clip it alike.
        if name.endswith(("input_min", "input_max")):
            buffer.fill_(-1.5 if name.endswith("_min") else 1.25)
        elif name.endswith(("_min", "_max", "std_bias", "std_scale")):
            buffer.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
    for name, weight in model.named_parameters():
        # llama.cpp b9222 norms after Gemma 4's projection. With a rotation, that is the same.
        if name.endswith("embedding_projection.weight"):
            torch.nn.init.orthogonal_(weight)
    model.to(torch.bfloat16).save_pretrained(folder)
    processor = {"image_processor": case.processor, "video_processor": case.video_processor}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def pair_of(folder, path):
    pair = as_gguf_pair(open_source(LocalOptions(str(folder))), "q8_0", path)
    assert pair.projector, pair.text_only_cause
    return pair


def write_pair(folder, path):
    """Quantise a model to Q8_0. Return the paths of the model and of its projector."""
    path.parent.mkdir(exist_ok=True)
    pair = pair_of(folder, path)
    write_all([pair.model, pair.projector], lambda size: None)
    return path, pair.projector.path


def write_file(path, metadata, tensors):
    """Write a GGUF file whose tensors are given as they are stored, or as arrays."""
    arrays = {name: each for name, each in tensors.items() if isinstance(each, np.ndarray)}
    tensors = tensors | {name: from_floats(each) for name, each in arrays.items()}
    # The reader gives the header's own fields as keys too.
    metadata = {key: value for key, value in metadata.items() if not key.startswith("GGUF.")}
    write_gguf(GgufFile(path, metadata, tensors), lambda size: None)
    return path


def in_floats(file):
    """Write a file's tensors as F32, with which llama.cpp does not round activations."""
    tensors = {name: tensor.convert("F32") for name, tensor in file.tensors.items()}
    return write_file(file.path, file.metadata, tensors)


def blotches(size, seed=0):
    """A picture of smooth colours, which two ways of resizing turn into nearly the same."""
    corners = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), "u1")
    return Image.fromarray(corners).resize(size, Image.Resampling.BICUBIC)


def question(name, seed=0):
    return user("The mill ", image_part(blotches(CASES[name].size, seed)), "and the sea")


def load_seeing(model, **options):
    exact = {"activation_bits": 16, "max_model_len": 1024, "kv_cache_memory": "16MiB"}
    return load(model, skip_tokenizer_init=False, **exact | options)


def answer(model, *messages):
    """Return the prompt's ids, and the logprobs of all tokens that may follow it."""
    request = GenerationRequest(
        [Chat(messages)],
        SamplingParams(max_tokens=1, temperature=0),
        logprobs=0,
        probe_ids=tuple(range(model.loaded.vocabulary)),
        return_prompt=True,
    )
    [choice] = run(model, request)
    logprobs = np.array([each.logprob for each in choice.tokens[0].probed])
    return [token.id for token in choice.prompt.tokens], logprobs
