"""Runs `benchmarks.scaling` on a few layers of Qwen3-4B's shape, with random weights."""

import sys
import tempfile

from benchmarks import scaling
from benchmarks.gpu.shapes import FEW_LAYERS, TINY, random_model

if __name__ == "__main__":
    if "--tiny" in sys.argv:
        changes = TINY
        flags = ["--depth", "1000"]
    else:
        # The LM head keeps about its share of the whole model's weights.
        changes = FEW_LAYERS | {"vocab_size": 8192}
        flags = []
    with tempfile.TemporaryDirectory() as folder:
        random_model("qwen3-4b", "cpu", **changes).save_pretrained(folder)
        scaling.main([folder, *flags])
