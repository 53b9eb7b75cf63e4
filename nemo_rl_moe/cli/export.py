"""The `export` command, which converts a checkpoint to Hugging Face format."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl_moe.cli.common import reporting


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    fp8 = "fp8"


def export(
    checkpoint: Annotated[
        Path, typer.Argument(help="A step_N folder, or the folder that holds them for the latest.")
    ],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write LoRA as a PEFT adapter, not merged.")
    ] = False,
    base: Annotated[
        Path | None,
        typer.Option(help="Where the model that the run started from is now, if it has moved."),
    ] = None,
    shard_gib: Annotated[
        float,
        typer.Option(min=0, max=2**20, help="The largest weights file, and about the memory used."),
    ] = 2,
    dtype: Annotated[
        Dtype | None,
        typer.Option(
            help="Of the weights written. Without it, as they trained, or float32 where "
            "merging in bfloat16 would lose over 2% of an adapter's change. fp8 quantises the "
            "linear layers in blocks, as FP8 rollouts do."
        ),
    ] = None,
    inexact: Annotated[
        bool, typer.Option("--inexact", help="Write even what would load as another model.")
    ] = False,
    unquantised: Annotated[
        list[str] | None,
        typer.Option(help="With fp8, keep modules whose name holds this in bfloat16. Repeatable."),
    ] = None,
    text_only: Annotated[
        bool,
        typer.Option(
            "--text-only",
            help="Leave out the base's vision tower and multi-token-prediction layer, which are "
            "otherwise copied from it.",
        ),
    ] = False,
) -> None:
    """Write a checkpoint as a Hugging Face model folder."""
    from nemo_rl_moe.checkpoint.export import export as write
    from nemo_rl_moe.metrics.terminal import terminal

    with reporting(), terminal():
        shard_bytes = int(shard_gib * 2**30)
        kept = unquantised or ()
        write(checkpoint, out, adapter, base, shard_bytes, dtype, inexact, kept, text_only)
