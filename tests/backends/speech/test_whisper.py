"""Real Whisper models in process, with transformers as the oracle."""

import contextlib
import json
import shutil
import threading
from dataclasses import replace

import numpy as np
import psutil
import pytest

from backends.contract.errors import RequestError, StartupError
from backends.contract.output import join_deltas
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.contract.speech import Transcription
from backends.cpu.kernels.isa import supported_isas
from backends.local.model import load_model
from backends.offline.transcribing import transcribe
from backends.runtime.options import LocalOptions
from backends.speech.rules import TimestampRules
from backends.vision.limits import MediaLimits
from tests.support.marks import sweep
from tests.support.speech import (
    COMMITS,
    RATE,
    SHORT_WORDS,
    WHISPER_TINY,
    clip_path,
    clips,
    encoded,
    long_recording,
    samples_of,
    wav_of,
    whisper_folder,
    word_errors,
    words_of,
)
from tidemill import Engine

BASE = "openai/whisper-base"


def loaded(folder=None, **options):
    return contextlib.closing(load_model(LocalOptions(str(folder or whisper_folder()), **options)))


@pytest.fixture(scope="module")
def tiny():
    with loaded() as model:
        yield model


def hear(model, samples, sampling=None, prompt="", **settings):
    transcription = Transcription(wav_of(samples), **settings)
    sampling = sampling or SamplingParams()
    request = GenerationRequest([prompt], sampling, logprobs=0, transcription=transcription)
    result = join_deltas(list(transcribe(model, request, progress=False)))
    return replace(result, usage=None)


def transformers_hears(reference, folder, samples, **settings):
    """Its greedy tokens after the prompt, their logprobs, and their times."""
    import torch
    from transformers import GenerationMixin, WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained(folder)
    features = extract(samples / 32768, sampling_rate=RATE, return_tensors="pt").input_features
    runs = []

    def recording(*arguments, **options):
        options["generation_config"].output_scores = True
        runs.append(generate(*arguments, **options))
        return runs[-1]

    generate = GenerationMixin.generate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GenerationMixin, "generate", recording)
        reference.generate(
            features, return_timestamps=True, return_dict_in_generate=True, **settings
        )
    scores = torch.cat(runs[0].scores).log_softmax(-1)
    tokens = runs[0].sequences[0, -len(scores) :].tolist()
    return tokens, [float(row[token]) for row, token in zip(scores, tokens, strict=True)]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "count"), sweep([(WHISPER_TINY, 1), (BASE, 5)], quick=[(WHISPER_TINY, 1)])
)
def test_greedy_tokens_and_logprobs_are_those_of_transformers(name, count):
    from transformers import WhisperForConditionalGeneration

    folder = whisper_folder(name)
    reference = WhisperForConditionalGeneration.from_pretrained(folder)
    with loaded(folder) as model:
        for path in list(clips())[:count]:
            samples = samples_of(path)
            tokens, logprobs = transformers_hears(reference, folder, samples, task="transcribe")
            result = hear(model, samples)
            ours = [token for segment in result.speech.segments for token in segment.tokens]
            end = reference.config.eos_token_id
            assert [*ours, end] == tokens
            of_text = [each for each, token in zip(logprobs, tokens, strict=True) if token < end]
            differences = np.abs([token.logprob for token in result.tokens] - np.array(of_text))
            print(path.name, "largest difference", differences.max())
            assert differences.max() < 0.05
            assert result.speech.segments[0].avg_logprob == pytest.approx(
                np.mean(logprobs), abs=0.01
            )


def test_words_are_timed_where_they_are_spoken(tiny):
    samples = samples_of(clip_path())
    pause = np.zeros(5 * RATE, np.int16)
    other = samples_of(clip_path("0930.wav"))
    speech = hear(tiny, np.concatenate([pause, samples, pause, other]), needs_words=True).speech
    words = speech.words
    assert [each.word for each in words] == "".join(each.text for each in speech.segments).split()
    assert all(each.start < each.end for each in words)
    first = [each for each in words if each.end < 8.1]
    assert words_of(" ".join(each.word for each in first)) == SHORT_WORDS.split()
    assert 5.1 < first[0].start < 5.4
    assert 13.1 < words[len(first)].start < 13.4


NOISE = np.random.default_rng(0).normal(size=8 * RATE)
CLICK = np.where(np.arange(len(NOISE)) // 200 == 250, 8000, 20) * NOISE
HUM = 3000 * np.sin(np.arange(len(NOISE)) * (2 * np.pi * 50 / RATE)) + 20 * NOISE
NO_SPEECH = {
    "zeros": 0 * NOISE,
    "hiss": 300 * NOISE,
    "faint": 5 * NOISE,
    "hum": HUM,
    "click": CLICK,
}


@pytest.mark.parametrize("kind", sweep(list(NO_SPEECH), quick=["zeros", "hiss"]))
def test_silence_and_noise_give_no_text(tiny, kind):
    result = hear(tiny, NO_SPEECH[kind])
    assert (result.text, result.speech.segments, result.speech.duration) == ("", [], 8)


def test_a_loop_is_read_again_at_a_higher_temperature(tiny, monkeypatch):
    allowed_after = TimestampRules.allowed_after
    readings = []

    def looping_at_first(rules, tokens, loudness):
        if not tokens:
            readings.append(None)
        if len(readings) > 1 or not tokens:
            return allowed_after(rules, tokens, loudness)
        word, end = 293, 50257
        only = np.arange(52_000) == (word if len(tokens) < 40 else end)
        return np.packbits(only, bitorder="little").view(np.int32)

    monkeypatch.setattr(TimestampRules, "allowed_after", looping_at_first)
    [segment] = hear(tiny, samples_of(clip_path())).speech.segments
    assert (len(readings), segment.temperature) == (2, 0.2)
    assert word_errors(SHORT_WORDS, segment.text) <= 2


def melody(seconds):
    pitches = np.repeat(
        220 * 2 ** (np.random.default_rng(0).integers(0, 24, 3 * seconds) / 12), RATE // 3
    )
    time = np.arange(len(pitches))
    return 6000 * np.sin(2 * np.pi * pitches * time / RATE) * np.exp(-(time % (RATE // 3)) / 1500)


@pytest.mark.slow
def test_music_decides_no_language_and_has_a_bounded_cost(tiny):
    speech, words = long_recording(20)
    samples = np.concatenate([melody(29), np.zeros(RATE), speech])
    before = tiny.stats().generation_tokens
    result = hear(tiny, samples)
    assert tiny.stats().generation_tokens - before < 3 * 6 * 448
    spoken = "".join(each.text for each in result.speech.segments if each.start > 29)
    assert result.speech.language == "english"
    assert word_errors(words, spoken) < 0.2 * len(words.split())
    assert hear(tiny, samples, is_streamed=True) == result


@pytest.mark.slow
def test_a_segment_starts_with_its_speech_and_not_with_the_room(tiny):
    samples = samples_of(clip_path())
    swell = 1.5 + np.sin(np.arange(len(NOISE)) / 5000)
    [segment] = hear(tiny, np.concatenate([10 * NOISE * swell, samples])).speech.segments
    assert 7.5 < segment.start < 8.3


@pytest.mark.slow
def test_a_key_that_has_its_share_of_the_slots_still_gets_one_while_many_are_free(tiny):
    def never_wait():
        raise AssertionError("it had to wait")

    slots = tiny.core.audio_encoder.slots
    with (
        slots("a", 99, never_wait) as long,
        slots("a", 99, never_wait) as short,
        slots("b", 99, never_wait) as other,
    ):
        assert list(map(len, (long, short, other))) == [8, 1, 4]
        assert len({*long, *short, *other}) == 13


@pytest.mark.slow
def test_a_prompt_a_language_and_a_seed_each_have_their_effect(tiny):
    samples = samples_of(clip_path("0870.wav"))
    assert "Dashwood" not in hear(tiny, samples, prompt="Jon Dashwoode spoke.").text.split()
    assert hear(tiny, samples, languages=("de",)).speech.language == "german"
    assert hear(tiny, samples, languages=("de", "en")).speech.language == "english"
    warm = [SamplingParams(temperature=1, seed=seed) for seed in (1, 1, 2)]
    first, again, other = (hear(tiny, samples, sampling) for sampling in warm)
    assert first == again != other


@pytest.mark.slow
@pytest.mark.parametrize(("longest_gap", "hiss"), [(0.6, 0), (0, 0), (0, 100)])
def test_no_word_is_lost_where_windows_meet(longest_gap, hiss):
    samples, words = long_recording(150, seed=1, longest_gap=longest_gap)
    samples = samples + np.random.default_rng(0).normal(size=len(samples)) * hiss
    with loaded(whisper_folder(BASE)) as model:
        result = hear(model, samples)
    assert len({each.seek for each in result.speech.segments}) >= 5
    # The reader stumbles in one clip, "more a amiable", which the model tidies.
    assert word_errors(words.replace("more a ", "more "), result.text) <= len(words.split()) // 100


@pytest.mark.slow
def test_the_bits_depend_on_no_load_no_setting_and_no_instruction_set(tiny):
    samples, _ = long_recording(70)
    expected = hear(tiny, samples, needs_words=True)
    assert hear(tiny, samples, needs_words=True, is_streamed=True) == expected

    results = []
    threads = [
        threading.Thread(target=lambda: results.append(hear(tiny, samples, needs_words=True)))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [expected] * 3

    # The cache is so small that sequences are preempted.
    tight = {"max_num_batched_tokens": 5, "kv_cache_memory": "3200KiB", "threads": 1}
    others = [{"instruction_set": isa.name} for isa in supported_isas()[1:]]
    for options in (tight, {"media": MediaLimits(audio_windows=1)}, *others):
        with loaded(**options) as model:
            assert hear(model, samples, needs_words=True) == expected, options


@pytest.mark.slow
def test_the_windows_of_a_recording_share_steps(tiny):
    before = tiny.stats()
    hear(tiny, long_recording(150)[0])
    after = tiny.stats()
    assert after.generation_tokens - before.generation_tokens > 3 * (after.steps - before.steps)


@pytest.mark.slow
def test_an_hour_takes_little_more_memory_than_its_samples(tiny):
    samples, words = long_recording(3600)
    request = GenerationRequest([""], transcription=Transcription(encoded(samples, "flac", "flac")))
    hear(tiny, samples[: 300 * RATE])
    process = psutil.Process()
    before = peak = process.memory_info().rss
    texts = []
    for delta in transcribe(tiny, request, progress=False):
        texts.append(delta.text)
        peak = max(peak, process.memory_info().rss)
    print("growth", peak - before, "errors", word_errors(words, "".join(texts)), len(words.split()))
    assert peak - before < samples.nbytes + (100 << 20)
    assert word_errors(words, "".join(texts)) < 0.05 * len(words.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "q8_0"},
        {"quantization": "q4_k_m"},
        {"dtype": "float32"},
        {"kv_cache_dtype": "int8"},
    ],
    ids=str,
)
def test_other_precisions_have_their_own_fingerprint_and_hear_the_same(tiny, options):
    with loaded(**options) as model:
        assert model.info.fingerprint != tiny.info.fingerprint
        assert word_errors(SHORT_WORDS, hear(model, samples_of(clip_path())).text) <= 2


@pytest.mark.slow
def test_what_a_checkpoint_cannot_do_is_refused(tmp_path):
    shutil.copytree(whisper_folder(), tmp_path, dirs_exist_ok=True)
    path = tmp_path / "generation_config.json"
    changes = {"is_multilingual": False, "alignment_heads": [[9, 0]]}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with loaded(tmp_path) as model:
        for settings, cause in (
            ({"translates": True}, "cannot translate"),
            ({"languages": ("de",)}, "it knows en$"),
            ({"needs_words": True}, "alignment_heads"),
        ):
            with pytest.raises(RequestError, match=cause):
                hear(model, NOISE, **settings)
    (tmp_path / "preprocessor_config.json").write_text('{"hop_length": 320}')
    with pytest.raises(StartupError, match="hop_length must be 160"):
        loaded(tmp_path)


@pytest.mark.slow
def test_the_engine_takes_a_path_bytes_or_floats():
    path = clip_path()
    with Engine(WHISPER_TINY, revision=COMMITS[WHISPER_TINY]) as engine:
        result = engine.transcribe(path, word_timestamps=True)
        assert words_of(result["text"]) == SHORT_WORDS.split()
        assert (result["language"], result["duration"]) == ("english", 2.99)
        with path.open("rb") as file:
            assert engine.transcribe(file, word_timestamps=True) == result
        assert engine.transcribe(samples_of(path) / 32768, word_timestamps=True) == result
        for wrong, cause in (
            (samples_of(path), "floats"),
            (samples_of(path) * 1.0, "from -1 to 1"),
            (path.with_name("no.wav"), "cannot read"),
        ):
            with pytest.raises(RequestError, match=cause):
                engine.transcribe(wrong)
        with pytest.raises(RequestError, match="cannot generate text"):
            engine.generate("Hello")
