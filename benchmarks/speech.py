"""Transcribing ten minutes, beside faster-whisper: python -m benchmarks.speech [MODEL]

Needs faster-whisper, and the clips in ../shared/data/speech."""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel

from backends.runtime.machine import usable_cpus
from tests.support.speech import RATE, long_recording, wav_of, word_errors
from tidemill import Engine

SECONDS = 600
ROUNDS = 3
# Our settings, and the type of faster-whisper's that they are compared with.
PAIRS = {"default": ({}, "float32"), "q8_0": ({"quantization": "q8_0"}, "int8")}


def ours(engine, path):
    return engine.transcribe(path, language="en", progress=False)["text"]


def theirs(model, path):
    segments, _ = model.transcribe(str(path), language="en", beam_size=1, best_of=1)
    return "".join(segment.text for segment in segments)


def compare(runs, path, words):
    """Print each run's median time and errors, and the median ratio of the others to the first."""
    seconds = {name: [] for name in runs}
    errors = {}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            started = time.perf_counter()
            text = run(path)
            seconds[name].append(time.perf_counter() - started)
            errors[name] = word_errors(words, text)
    own = next(iter(seconds.values()))
    for name, times in seconds.items():
        ratio = statistics.median(other / ours for other, ours in zip(times, own, strict=True))
        listed = ", ".join(f"{each:.1f}" for each in times)
        print(f"{name}: {listed} s; ratio {ratio:.2f}; {errors[name]} word errors", flush=True)


def main(name="openai/whisper-small"):
    samples, words = long_recording(SECONDS)
    print(f"{len(samples) / RATE:.0f} seconds, {len(words.split())} words, {usable_cpus()} threads")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "speech.wav")
        path.write_bytes(wav_of(samples))
        converter = TransformersConverter(name, copy_files=["tokenizer.json"])
        converted = converter.convert(f"{folder}/converted")
        for label, (options, compute_type) in PAIRS.items():
            peer = WhisperModel(
                converted, "cpu", compute_type=compute_type, cpu_threads=usable_cpus()
            )
            with Engine(name, device="cpu", **options) as engine:
                runs = {
                    f"tidemill {label}": partial(ours, engine),
                    f"faster-whisper {compute_type}, batched": partial(
                        theirs, BatchedInferencePipeline(peer)
                    ),
                    f"faster-whisper {compute_type}, plain": partial(theirs, peer),
                }
                compare(runs, path, words)


if __name__ == "__main__":
    main(*sys.argv[1:])
