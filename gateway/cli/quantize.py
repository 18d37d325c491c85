"""tidemill quantize"""

from __future__ import annotations

import signal
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from backends.contract.errors import StartupError
from backends.contract.settings import check_choice
from backends.contract.sizes import format_size
from backends.runtime.options import QUANTIZATIONS, LocalOptions
from gateway.cli.flags import given, with_setting_flags
from gateway.cli.terminal import note


@with_setting_flags(LocalOptions, only=("revision", "download", "base_model", "chat_template"))
def quantize(
    model: Annotated[str, typer.Argument(help="A model in safetensors, or a LoRA adapter of one.")],
    out: Annotated[Path, typer.Option(help="The new GGUF file.")],
    mix: Annotated[
        str, typer.Option("--type", metavar="TYPE", help=f"One of {', '.join(QUANTIZATIONS)}.")
    ] = "q4_k_m",
    **flags: Any,
) -> None:
    """Save a model as a quantised GGUF file, with its tokenizer and its chat template."""
    from tqdm import tqdm

    from backends.models.gguf_export import as_gguf
    from backends.runtime.files import find_files
    from backends.runtime.opening import open_source
    from backends.weights.gguf.writer import write_gguf

    check_choice("--type", mix, QUANTIZATIONS)
    if out.exists():
        raise StartupError(f"{out} exists; remove it, or name another file")
    options = LocalOptions(model, **given(**flags))
    files = find_files(options)
    if files.weights.is_file():
        raise StartupError(f"{model} is a GGUF file already; start from the model's safetensors")
    if files.modelfile:
        note(f"The file will not have the settings of the alias {model}.")
    source = open_source(options, replace(files, modelfile=None))
    if source.retrieval:
        raise StartupError("only a model that generates can be saved as GGUF")
    if getattr(source.config, "vision_config", None):
        note("The file will take text only.")
    file = as_gguf(source, mix, out)
    # Like Ctrl-C, so that the unfinished file is removed.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    total = sum(tensor.nbytes for tensor in file.tensors.values())
    with tqdm(total=total, unit="B", unit_scale=True, desc="Quantising", mininterval=1) as bar:
        write_gguf(file, bar.update)
    typer.echo(f"Saved {out}, {format_size(out.stat().st_size)}")
