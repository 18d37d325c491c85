"""Opening a model need not import torch, and never keeps it from those who do."""

import subprocess
import sys

import pytest

from tests.support.gguf_files import write_gguf
from tests.support.models import write_random_model

SCRIPT = """
import sys
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions

config = open_source(LocalOptions(sys.argv[1], skip_tokenizer_init=True)).config
assert "torch" not in sys.modules

from transformers import AutoModelForCausalLM, modeling_rope_utils
from transformers import AutoConfig
import torch

# Its config checks the name of an activation.
AutoConfig.for_model("pocket_tts")
assert modeling_rope_utils.torch.Tensor is torch.Tensor
assert AutoModelForCausalLM.from_config(config)(torch.tensor([[1, 2]])).logits.isfinite().all()
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_gguf_file_opens_without_torch_and_transformers_still_works(tmp_path, family):
    path = tmp_path / "model.gguf"
    write_gguf(path, write_random_model(tmp_path, family, head_dim=12))
    done = subprocess.run([sys.executable, "-c", SCRIPT, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_models_own_code_may_import_a_part_of_torch():
    script = (
        "from backends.runtime.deferred_torch import torch_deferred\n"
        "with torch_deferred():\n"
        "    import transformers.modeling_rope_utils, torch.distributed, torch.autograd\n"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
