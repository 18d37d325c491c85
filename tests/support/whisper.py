"""A small random Whisper, and what transformers computes for it. It needs no tokenizer."""

import contextlib

import numpy as np

from backends.contract.sampling import SamplingParams
from backends.local.speech import AudioPlacement
from backends.runtime.cross_cache import CrossSource
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from backends.vision.limits import MediaLimits
from tests.support.models import perturb, random_ids
from tests.support.runs import run_to_end

SIZES = {"d_model": 48, "encoder_ffn_dim": 100, "decoder_ffn_dim": 72, "vocab_size": 333}
SIZES |= {"encoder_layers": 2, "decoder_layers": 2, "max_source_positions": 100}
SIZES |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "pad_token_id": 0}
SIZES |= {"max_target_positions": 64, "num_mel_bins": 128}
FIRST_TIMESTAMP = 320
_NEW_TOKENS = 6


def write_random_whisper(folder, **settings):
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    torch.manual_seed(0)
    model = perturb(WhisperForConditionalGeneration(WhisperConfig(**SIZES | settings)))
    # Exact in every type.
    model.half().float().eval().save_pretrained(folder)
    return model


def assert_hears_like_transformers(folder, reference, load, device, dtype, tolerance):
    """Two sounds in the same steps: their tokens, all logprobs, and one layer's queries."""
    random = np.random.default_rng(0)
    sounds = [
        random.integers(-size, size, count, np.int16) for size, count in ((9000, 32000), (90, 7000))
    ]
    prompts = [random_ids(21), random_ids(3, seed=1)]
    options = LocalOptions(
        str(folder), skip_tokenizer_init=True, dtype=dtype, media=MediaLimits(audio_windows=3)
    )
    source = open_source(options)
    loaded = load(source.decoder, options)
    with contextlib.closing(loaded.runner), contextlib.ExitStack() as resources:
        encoder = AudioPlacement(source, options, device).load(loaded.cross_cache, resources)
        for slot, sound in enumerate(sounds, 1):
            encoder.encode(sound, slot, len, lambda: None)
        contexts = [_context(slot, prompt) for slot, prompt in enumerate(prompts, 1)]
        replies = run_to_end(loaded, zip(prompts, contexts, strict=True), max_num_batched_tokens=16)

    timestamps_were_due = set()
    for sound, prompt, context, reply in zip(sounds, prompts, contexts, replies, strict=True):
        tokens = [token.id for token in reply.tokens]
        logits, queries = _reference(reference, sound, prompt + tokens[:-1])
        sampled = logits[len(prompt) - 1 :]
        is_due = sampled[:, FIRST_TIMESTAMP:].logsumexp(-1) > sampled[:, :FIRST_TIMESTAMP].amax(-1)
        sampled[is_due, :FIRST_TIMESTAMP] = -np.inf
        timestamps_were_due |= set(is_due.tolist())
        ours = [
            [logprob for _, logprob in token.probed] for token in reply.prompt_scores + reply.tokens
        ]
        np.testing.assert_allclose(ours, logits.log_softmax(-1), atol=tolerance)
        np.testing.assert_allclose(context.cross_source.queries[1], queries, atol=tolerance)
    assert timestamps_were_due == {False, True}


def _context(slot, prompt):
    queries = np.zeros((len(prompt) + _NEW_TOKENS - 1, SIZES["d_model"]), np.float32)
    all_allowed = np.full(SIZES["vocab_size"] // 32 + 1, -1, np.int32)
    return SequenceContext(
        SamplingParams(temperature=1, max_tokens=_NEW_TOKENS),
        key=slot,
        logprobs=0,
        prompt_logprobs=0,
        probe_ids=tuple(range(SIZES["vocab_size"])),
        allowed_tokens=lambda drafted: all_allowed,
        first_timestamp=FIRST_TIMESTAMP,
        cross_source=CrossSource(slot, {1: queries}),
    )


def _reference(model, sound, ids):
    import torch
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor(feature_size=model.config.num_mel_bins, chunk_length=2)
    features = extract(sound / 32768, sampling_rate=16000, return_tensors="pt").input_features
    attention = model.model.decoder.layers[1].encoder_attn
    seen = []
    with (
        torch.no_grad(),
        attention.q_proj.register_forward_hook(lambda *call: seen.append(call[-1])),
    ):
        logits = model(features, decoder_input_ids=torch.tensor([ids])).logits
    return logits[0], seen[0][0] * attention.scaling
