import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.speech.loudness import TICK_SAMPLES, Loudness
from backends.speech.windows import windows_of
from tests.support.speech import RATE, clips, samples_of

pytestmark = pytest.mark.in_process
FULL = 1500


def bursts(lengths, hiss=0):
    """Sounds and pauses in turn, each so many ticks long, and which samples are of a sound."""
    random = np.random.default_rng(0)
    is_sound = np.repeat(np.arange(len(lengths)) % 2 == 0, np.array(lengths) * TICK_SAMPLES)
    samples = random.normal(size=len(is_sound)) * np.where(is_sound, 3000, hiss)
    return samples.astype(np.int16), is_sound


def spans(samples):
    return [
        (each.start * TICK_SAMPLES, each.start * TICK_SAMPLES + len(each.samples))
        for each in windows_of(samples, FULL)
    ]


@settings(max_examples=25)
@given(st.lists(st.integers(1, 2000), min_size=1, max_size=7), st.sampled_from([0, 20, 600]))
def test_every_sound_is_in_exactly_one_window(lengths, hiss):
    samples, is_sound = bursts(lengths, hiss)
    covered = np.zeros(len(samples), int)
    for start, end in spans(samples):
        assert 0 < end - start <= FULL * TICK_SAMPLES
        covered[start:end] += 1
    assert covered.max() == 1
    assert covered[is_sound].all()


@pytest.mark.parametrize("hiss", [0, 20, 1000])
def test_windows_meet_in_pauses(hiss):
    samples, is_sound = bursts([230, 20] * 16, hiss)
    found = spans(samples)
    assert len(found) == 3
    assert not any(
        is_sound[start - TICK_SAMPLES : start + TICK_SAMPLES].any() for start, _ in found
    )


def test_long_silence_is_left_out():
    samples, _ = bursts([1, 4000, 100, 4000])
    [_, (start, end)] = spans(samples)
    assert start / RATE == pytest.approx(79.5, abs=0.1)
    assert end / RATE == pytest.approx(82.5, abs=0.1)
    assert spans(np.zeros(100 * RATE, np.int16)) == []
    assert spans(np.full(RATE, 500, np.int16)) == []


def test_the_last_window_is_no_scrap():
    samples, _ = bursts([1000, 30, 450, 30, 20])
    assert [end - start > 3 * RATE for start, end in spans(samples)] == [True, True]


def test_a_clip_of_speech_is_one_whole_window_and_is_not_steady():
    for path in clips():
        samples = samples_of(path)
        assert spans(samples) == [(0, len(samples))]
        assert not Loudness(samples).is_steady
    assert Loudness(bursts([500])[0]).is_steady
