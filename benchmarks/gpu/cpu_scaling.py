"""`benchmarks.scaling measure` on a few layers of Qwen3-4B's shape, with random weights."""

import sys
import tempfile

from benchmarks import scaling
from benchmarks.gpu.shapes import FEW_LAYERS, TINY, random_model

if __name__ == "__main__":
    tiny = "--tiny" in sys.argv
    # The head keeps about its share of the whole model's weights.
    changes = TINY if tiny else FEW_LAYERS | {"vocab_size": 8192}
    with tempfile.TemporaryDirectory() as folder:
        random_model("qwen3-4b", "cpu", **changes).save_pretrained(folder)
        scaling.main(["measure", folder, *["--depth", "1000"] * tiny])
