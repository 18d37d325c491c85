"""Real speech, recordings that are made of it, and counting a transcription's errors."""

import io
import re
import wave
from pathlib import Path

import numpy as np
import pytest

RATE = 16_000
WHISPER_TINY = "openai/whisper-tiny"
# Tests assert on what they hear.
COMMITS = {
    WHISPER_TINY: "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "openai/whisper-base": "e37978b90ca9030d5170a5c07aadb050351a65bb",
}
FOLDER = Path(__file__).parents[3] / "shared/data/speech"
SHORT_CLIP = "0880.wav"
SHORT_WORDS = "he was not an ill disposed young man"


def whisper_folder(name=WHISPER_TINY):
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    return snapshot_download(name, revision=COMMITS[name], allow_patterns=files)


def clips():
    """The path of each clip with its words. It skips the test where there are none."""
    if not FOLDER.is_dir():
        pytest.skip("../shared/data/speech, beside the checkout, has the recordings for this test")
    rows = (line.split("\t") for line in (FOLDER / "transcripts.tsv").read_text().splitlines())
    return {FOLDER / name: words for name, words in rows}


def clip_path(name=SHORT_CLIP):
    return next(path for path in clips() if path.name == name)


def samples_of(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16)


def wav_of(samples):
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, RATE, 0, "NONE", ""))
        wav.writeframes(np.asarray(samples).clip(-32768, 32767).astype(np.int16).tobytes())
    return file.getvalue()


def long_recording(seconds, seed=0, longest_gap=0.6):
    """The samples and the words of shuffled clips, with gaps of random lengths between them."""
    random = np.random.default_rng(seed)
    spoken = [(samples_of(path), words) for path, words in clips().items()]
    parts, texts = [], []
    while sum(map(len, parts)) < seconds * RATE:
        if len(texts) % len(spoken) == 0:
            order = random.permutation(len(spoken))
        samples, words = spoken[order[len(texts) % len(spoken)]]
        parts += [samples, np.zeros(int(random.uniform(0, longest_gap) * RATE), np.int16)]
        texts.append(words)
    return np.concatenate(parts), " ".join(texts)


def encoded(samples, container, codec, rate=RATE, layout="mono"):
    """The samples as a file that FFmpeg has written."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate = RATE
        frame.pts = 0
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def words_of(text):
    return ["mister" if word == "mr" else word for word in re.findall(r"[a-z']+", text.lower())]


def word_errors(reference, text):
    """The fewest insertions, deletions and substitutions between two texts' words."""
    heard = np.array(words_of(text))
    steps = np.arange(len(heard) + 1)
    costs = steps
    for word in words_of(reference):
        arrivals = np.append(costs[0] + 1, np.minimum(costs[1:] + 1, costs[:-1] + (heard != word)))
        costs = np.minimum.accumulate(arrivals - steps) + steps
    return int(costs[-1])
