"""The rules for timestamps, and what becomes of the tokens of one window."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.speech import Segment, Speech
from backends.contract.speech_formats import as_text
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.speech.alignment import _cheapest_path, timed_words
from backends.speech.loudness import TICK_SAMPLES
from backends.speech.readings import Reading, best_of
from backends.speech.rules import TimestampRules
from backends.speech.vocabulary import Vocabulary
from backends.speech.windows import Window
from scheduler.step import Token
from tests.support.speech import whisper_folder


@pytest.fixture(scope="module")
def source():
    return open_source(LocalOptions(whisper_folder()))


@pytest.fixture(scope="module")
def vocabulary(source):
    return Vocabulary(source.tokenizer, source.config.vocab_size, source.generation_config)


def reading(vocabulary, *parts, logprob=-0.1):
    """A number is a timestamp, in ticks."""
    ids = []
    for part in parts:
        is_text = isinstance(part, str)
        encode = vocabulary.tokenizer.encode
        ids += (
            encode(part, add_special_tokens=False)
            if is_text
            else [vocabulary.first_timestamp + part]
        )
    return Reading(vocabulary, [Token(each, logprob) for each in [*ids, vocabulary.end]], 0.0)


def window(loud_ticks):
    """It is loud from the start, but for a pause around the tick 720."""
    samples = np.zeros(1500 * TICK_SAMPLES, np.int16)
    loud = loud_ticks * TICK_SAMPLES
    samples[:loud] = np.random.default_rng(0).integers(-3000, 3000, loud)
    samples[705 * TICK_SAMPLES : 735 * TICK_SAMPLES] = 0
    return Window(100, samples)


def test_the_masks_are_those_of_transformers(source, vocabulary):
    import torch
    from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor

    settings = SimpleNamespace(**source.generation_config)
    theirs = WhisperTimeStampLogitsProcessor(settings, 1, _detect_timestamp_from_logprob=False)
    rules = TimestampRules(vocabulary, source.generation_config)
    draw = random.Random(0)
    silence = window(0).loudness
    tokens = []
    for _ in range(40):
        scores = theirs(
            torch.tensor([[vocabulary.start, *tokens]]), torch.zeros(1, vocabulary.size)
        )
        expected = scores[0].isfinite().numpy()
        expected[settings.suppress_tokens] = False
        # We also keep the control tokens out of the text.
        expected[vocabulary.end + 1 : vocabulary.first_timestamp] = False
        bits = np.unpackbits(rules.allowed_after(tokens, silence).view(np.uint8), bitorder="little")
        assert np.flatnonzero(bits).tolist() == np.flatnonzero(expected).tolist()
        allowed = np.flatnonzero(bits)
        timestamps = allowed[allowed >= vocabulary.first_timestamp][:9]
        texts = allowed[allowed < vocabulary.end][:9]
        tokens.append(int(draw.choice([*timestamps, *texts])))


@pytest.mark.parametrize(
    ("parts", "loud_ticks", "spans", "rest_from"),
    [
        ((0, " One.", 200, 210, " Two.", 700), 720, [(0, 200), (210, 700)], None),
        ((0, " One.", 200), 700, [(0, 200)], 300),
        ((0, " One.", 200, 200), 230, [(0, 200)], 300),
        ((0, " One.", 200, 200, " Tw"), 700, [(0, 200)], 300),
        ((0, " One.", 200, 200, " Two."), 200, [(0, 200), (200, 1500)], None),
        ((0, " One.", 720, 720, " Two", 900, 900), 1000, [(0, 720)], 820),
        ((0, " One and two"), 700, [(0, 1500)], None),
    ],
)
def test_sound_that_the_text_stops_short_of_gets_a_window_of_its_own(
    vocabulary, parts, loud_ticks, spans, rest_from
):
    phrases, rest = reading(vocabulary, *parts).phrases(window(loud_ticks))
    assert [(each.start, each.end) for each in phrases] == spans
    assert (rest and rest.start) == rest_from


@pytest.mark.parametrize(("loud_ticks", "may_end"), [(200, True), (260, False)])
def test_a_segment_that_has_begun_before_more_sound_must_be_written(
    source, vocabulary, loud_ticks, may_end
):
    tokens = [token.id for token in reading(vocabulary, 0, " One.", 200, 200).tokens[:-1]]
    rules = TimestampRules(vocabulary, source.generation_config)
    bits = rules.allowed_after(tokens, window(loud_ticks).loudness).view(np.uint8)
    assert np.unpackbits(bits, bitorder="little")[vocabulary.end] == may_end


def test_repeats_that_a_good_reading_bears_out_are_no_loop(vocabulary):
    chorus = reading(vocabulary, 0, " Row your boat gently." * 4, 900)
    varied = (
        " Row your boat gently. Roe yore bote gent Lee! Rho ewer both, jointly? So you vote, Ben"
    )
    good = reading(vocabulary, 0, varied, 900, logprob=-0.5)
    assert (chorus.is_loop, good.is_good) == (True, True)
    assert best_of([chorus, good]) is chorus


def test_a_loop_loses_to_any_other_reading(vocabulary):
    loop = reading(vocabulary, 0, " and then" * 30, 900, logprob=-0.01)
    unsure = reading(vocabulary, 0, " And then he left.", 900, logprob=-1.5)
    worse = reading(vocabulary, 0, " Amber heel aft.", 900, logprob=-3)
    assert (loop.is_loop, loop.is_unsure, unsure.is_loop, unsure.is_unsure) == (1, 0, 0, 1)
    assert best_of([loop, unsure, worse]) is unsure


@pytest.mark.parametrize(
    ("language", "text", "words"),
    [
        ("en", ' "Well, isn\'t it - ill-made?"', ['"Well,', "isn't", "it", '- ill-made?"']),
        ("zh", "鬱蒼，好。", ["鬱", "蒼，", "好。"]),
    ],
)
def test_words_keep_their_punctuation_and_their_characters(vocabulary, language, text, words):
    phrases, _ = reading(vocabulary, 0, text, 700).phrases(window(700))
    timed = timed_words(vocabulary, language, window(700), phrases, range(0, 700, 10))
    assert [each.word for each in timed] == words
    assert all(one.start < one.end <= two.start for one, two in itertools.pairwise(timed))


def test_the_path_is_the_cheapest_of_all():
    def cost(starts, ends):
        return sum(
            row[first:end].sum() for row, first, end in zip(costs, starts, ends, strict=True)
        )

    def least_cost(starts):
        # A row is left downwards, or diagonally from the column before.
        ways = [{max(first + 1, entry), entry + 1} for first, entry in itertools.pairwise(starts)]
        return min(cost(starts, [*ends, 6]) for ends in itertools.product(*ways))

    for seed in range(20):
        costs = np.random.default_rng(seed).integers(-9, 9, (4, 6))
        paths = itertools.combinations_with_replacement(range(6), 3)
        assert least_cost(_cheapest_path(costs)) == min(least_cost([0, *each]) for each in paths)


def test_a_prompts_control_tokens_stay_text_and_a_long_one_is_refused(vocabulary):
    typed = "Hi <|endoftext|><|de|><|1.00|>"
    _, *ids = vocabulary.hint(typed, 223)
    assert max(ids) < vocabulary.end
    assert vocabulary.text_of(ids) == f" {typed}"
    with pytest.raises(RequestError, match="limit of 223 tokens"):
        vocabulary.hint("word " * 224, 223)


def test_a_language_may_be_a_code_a_name_or_a_locale(vocabulary):
    assert vocabulary.candidates(["DE", "German", "pt_BR", "nb-NO"]) == ["de", "pt", "no"]
    assert len(vocabulary.candidates([])) == 99
    with pytest.raises(RequestError, match="does not know the language 'elvish'"):
        vocabulary.candidates(["elvish"])


def test_subtitles_keep_text_as_text():
    segment = Segment(0, 3599.9996, 3661.5, " a <b> &\n\nc --> d", [], 0, 0, 0, 0)
    result = Delta(speech=Speech(4000, 4000, segments=[segment]))
    assert as_text(result, "srt") == "1\n01:00:00,000 --> 01:01:01,500\na <b> & c → d\n\n"
    assert as_text(result, "vtt") == (
        "WEBVTT\n\n01:00:00.000 --> 01:01:01.500\na &lt;b&gt; &amp; c --&gt; d\n\n"
    )
