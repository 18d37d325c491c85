import io
import random
import wave

import numpy as np
import pytest

from backends.contract.errors import RequestError
from backends.speech.audio_files import AudioDecoder, decode_audio
from tests.support.speech import RATE, encoded, wav_of

TONE = (8000 * np.sin(np.arange(2 * RATE) * (2 * np.pi * 440 / RATE))).astype(np.int16)
FILES = [
    ("wav", "pcm_u8", 8000, "mono"),
    ("wav", "pcm_s24le", 96000, "5.1"),
    ("wav", "pcm_f32le", 44100, "stereo"),
    ("wav", "pcm_mulaw", 8000, "mono"),
    ("mp3", "libmp3lame", 44100, "stereo"),
    ("ipod", "aac", 48000, "stereo"),
    ("flac", "flac", 22050, "stereo"),
    ("ogg", "libopus", 48000, "mono"),
    ("webm", "libopus", 48000, "stereo"),
]


def decoded(data, most_seconds=60):
    return np.frombuffer(decode_audio(data, most_seconds), np.int16)


def test_samples_at_the_models_rate_are_unchanged():
    extremes = np.array([-32768, 32767, -1, 0, 1] * 100, np.int16)
    assert decoded(wav_of(extremes)).tolist() == extremes.tolist()


@pytest.mark.parametrize("form", FILES, ids=str)
def test_each_format_rate_and_layout_gives_the_same_sound(form):
    samples = decoded(encoded(TONE, *form))
    assert len(samples) == pytest.approx(len(TONE), abs=RATE // 20)
    spectrum = np.abs(np.fft.rfft(samples[RATE // 2 :][:RATE]))
    assert spectrum.argmax() == 440


@pytest.mark.parametrize("channels", [2, 3, 11])
def test_every_channel_is_heard(channels):
    frames = np.zeros((len(TONE), channels), np.int16)
    frames[:, -1] = TONE
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((channels, 2, RATE, 0, "NONE", ""))
        wav.writeframes(frames.tobytes())
    np.testing.assert_allclose(decoded(file.getvalue()), TONE / channels, atol=0.51)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"Dear Sir,\n" * 99,
        wav_of(TONE)[:30],
        wav_of([]),
        b"ffconcat version 1.0\nfile 'other.wav'\n",
    ],
    ids=["empty", "text", "cut header", "no samples", "playlist"],
)
def test_what_is_no_recording_is_refused(data):
    with pytest.raises(RequestError, match=r"is broken|has no sound") as refusal:
        decoded(data)
    assert refusal.value.param == "file"


def test_a_damaged_file_is_read_or_refused_and_a_long_one_is_refused():
    draw = random.Random(0)
    decoder = AudioDecoder(most_seconds=3)
    outcomes = set()
    try:
        for form in FILES:
            data = bytearray(encoded(TONE, *form))
            for _ in range(30):
                data[draw.randrange(min(len(data), 1500))] = draw.randrange(256)
            try:
                outcomes.add(len(decoder.decode(bytes(data), lambda: None)) > 0)
            except RequestError as error:
                outcomes.add(error.status)
        with pytest.raises(RequestError, match=r"3 seconds \(media.audio_seconds\)"):
            decoder.decode(encoded(np.tile(TONE, 2), "flac", "flac"), lambda: None)
    finally:
        decoder.close()
    assert outcomes == {True, 400}
