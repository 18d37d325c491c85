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
from backends.weights.projector_files import is_projector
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
    """Save a model as a quantised GGUF file, with an mmproj file beside it if it sees."""
    from tqdm import tqdm

    from backends.models.gguf_export import as_gguf_pair
    from backends.runtime.files import find_files
    from backends.runtime.opening import open_source
    from backends.weights.gguf.writer import write_all

    check_choice("--type", mix, QUANTIZATIONS)
    if is_projector(out.name):
        raise StartupError(f"--out names the model, and {out.name} would be taken for a projector")
    _require_absent(out)
    options = LocalOptions(model, **given(**flags))
    files = find_files(options)
    if files.weights.is_file():
        raise StartupError(f"{model} is a GGUF file already; start from the model's safetensors")
    if files.modelfile:
        note(f"The file will not have the settings of the alias {model}.")
    source = open_source(options, replace(files, modelfile=None))
    if source.task != "generate":
        raise StartupError("only a model that generates can be saved as GGUF")
    pair = as_gguf_pair(source, mix, out)
    if pair.text_only_cause:
        note(f"The file will take text only: {pair.text_only_cause}")
    if pair.projector:
        _require_absent(pair.projector.path)
    written = [file for file in (pair.projector, pair.model) if file]
    # Like Ctrl-C, so that the unfinished file is removed.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    total = sum(tensor.nbytes for file in written for tensor in file.tensors.values())
    with tqdm(total=total, unit="B", unit_scale=True, desc="Quantising", mininterval=1) as bar:
        write_all(written, bar.update)
    for file in reversed(written):
        typer.echo(f"Saved {file.path}, {format_size(file.path.stat().st_size)}")


def _require_absent(path: Path) -> None:
    if path.exists():
        raise StartupError(f"{path} exists; remove it, or name another file")
