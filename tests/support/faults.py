"""`tidemill`, with faults injected into its runners. Run as a script.

A file named `gpu` or `cpu` in the folder that FAULTS names holds a fault:
`load` fails the start; `prefill` and `decode` fail such steps; `rows N` runs out of memory in
steps of more than N rows.
"""

import os
from pathlib import Path

WORDS = 333


def write_wordy_model(folder, family="llama", **settings):
    """A random model whose token N is the word `wN`, so that text shows every token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from tests.support.models import write_random_model

    write_random_model(folder, family, vocab_size=WORDS, **settings)
    words = Tokenizer(models.WordLevel({f"▁w{n}": n for n in range(WORDS)}, "▁w0"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def faulty_program(folder):
    """Returns what `Server` needs to run this script, with `folder` for the faults."""
    from tests.support.server import script_program

    env = {
        "FAULTS": str(folder),
        "TRITON_INTERPRET": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    return {"program": script_program(folder, __file__), "env": env}


def _inject(runner, name):
    import torch

    start, execute = runner.__init__, runner.execute

    def fault():
        path = Path(os.environ["FAULTS"]) / name
        return path.read_text().split() if path.exists() else []

    def faulty_start(self, *arguments, **options):
        if fault() == ["load"]:
            raise RuntimeError(f"injected {name} fault at the start")
        start(self, *arguments, **options)

    def faulty_execute(self, step):
        phases = {"prefill" if each.start < each.prompt_length else "decode" for each in step}
        # Memory fails inside the step, so that the runner's own handling of it is tested.
        match fault():
            case ["rows", most] if sum(each.end - each.start for each in step) > int(most):
                self._hidden_states = out_of_memory
            case [phase] if phase in phases:
                raise RuntimeError(f"injected {name} fault in {phase}")
        try:
            return execute(self, step)
        finally:
            vars(self).pop("_hidden_states", None)

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("injected lack of memory")

    runner.__init__, runner.execute = faulty_start, faulty_execute


if __name__ == "__main__":
    from triton.runtime.interpreter import InterpreterBuilder

    from backends.cpu.runner import CpuRunner
    from backends.cuda.gpu import InterpretedGpu
    from backends.cuda.runner import CudaRunner
    from gateway.cli.main import main
    from tests.support.cuda import dot_in_order

    # Exact, as a GPU is, so that steps carry drafts when they fail.
    InterpreterBuilder.create_dot, InterpretedGpu.exact = dot_in_order, True
    _inject(CudaRunner, "gpu")
    _inject(CpuRunner, "cpu")
    main()
