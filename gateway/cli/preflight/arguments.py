"""tidemill preflight"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from backends.runtime.options import LocalOptions
from gateway.cli.flags import flag_names, given, with_setting_flags
from gateway.cli.preflight.plan import SWEPT, Combination, parse_counts


@with_setting_flags(LocalOptions, without=SWEPT)
def preflight(
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a GGUF file.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the report.")],
    tensor_parallel_size: Annotated[
        str, typer.Option(*flag_names("tensor_parallel_size"), help="Sizes to try, such as 1,2.")
    ] = "1",
    max_num_seqs: Annotated[
        str, typer.Option(*flag_names("max_num_seqs"), help="Limits to try, such as 8,16.")
    ] = str(LocalOptions.max_num_seqs),
    timeout: Annotated[float, typer.Option(help="Seconds for a server to start.", min=0)] = 900,
    **flags: Any,
) -> None:
    """Start a model with each combination of settings, and write a checksummed report."""
    from gateway.cli.preflight.sweep import sweep

    combinations = [
        Combination(size, sequences)
        for size in parse_counts("--tensor-parallel-size", tensor_parallel_size)
        for sequences in parse_counts("--max-num-seqs", max_num_seqs)
    ]
    raise typer.Exit(sweep(model, combinations, given(**flags), out, timeout))
