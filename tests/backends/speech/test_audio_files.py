import io
import random
import wave

import av
import numpy as np
import pytest

from backends.contract.errors import RequestError
from backends.speech.audio_files import AudioDecoder, decode_audio, unpack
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
    return unpack(decode_audio(data, most_seconds)).samples


def test_samples_at_the_models_rate_are_unchanged():
    extremes = np.array([-32768, 32767, -1, 0, 1] * 100, np.int16)
    assert decoded(wav_of(extremes)).tolist() == extremes.tolist()


@pytest.mark.parametrize("form", FILES, ids=str)
def test_each_format_rate_and_layout_gives_the_same_sound(form):
    samples = decoded(encoded(TONE, *form))
    assert len(samples) == pytest.approx(len(TONE), abs=RATE // 20)
    spectrum = np.abs(np.fft.rfft(samples[RATE // 2 :][:RATE]))
    assert spectrum.argmax() == 440


def test_joined_padded_and_cut_off_files_keep_their_sound():
    mp3 = encoded(TONE, "mp3", "libmp3lame", 44100)
    other = encoded(TONE, "mp3", "libmp3lame", 22050, "stereo")
    aac = encoded(TONE, "adts", "aac", 48000)
    for data, seconds in (
        (mp3 + mp3, 4),
        (mp3 + other, 4),
        (mp3 + bytes(3000), 2),
        (aac[:-300], 2),
    ):
        assert len(decoded(data)) / RATE == pytest.approx(seconds, abs=0.25)
    assert unpack(decode_audio(aac[:-300], 60)).is_damaged
    assert not unpack(decode_audio(aac, 60)).is_damaged


def test_sound_keeps_its_time_across_a_gap():
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as output:
        stream = output.add_stream("pcm_s16le", rate=RATE, layout="mono")
        for second in (0, 5):
            frame = av.AudioFrame.from_ndarray(TONE[None], format="s16", layout="mono")
            frame.sample_rate = RATE
            frame.pts = second * RATE
            output.mux(stream.encode(frame))
    assert decoded(file.getvalue()).tolist() == [*TONE, *[0] * (3 * RATE), *TONE]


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
                outcomes.add(len(decoder.decode(bytes(data), lambda: None).samples) > 0)
            except RequestError as error:
                outcomes.add(error.status)
        with pytest.raises(RequestError, match=r"3 seconds \(media.audio_seconds\)"):
            decoder.decode(encoded(np.tile(TONE, 2), "flac", "flac"), lambda: None)
    finally:
        decoder.close()
    assert outcomes == {True, 400}
