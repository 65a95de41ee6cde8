"""rnnlm export"""

from pathlib import Path

import click

from rnnlm.commands.options import PATH, model_option


@click.command("export")
@model_option()
@click.option(
    "--format",
    "layout",
    type=click.Choice(["onnx", "sherpa-online", "sherpa-offline"]),
    default="onnx",
    show_default=True,
    help="All are ONNX files: for any runtime, or for sherpa-onnx's streaming or other recognisers.",
)
@click.option("--out", type=PATH, required=True, help="The file to write.")
def command(model_path: Path, layout: str, out: Path) -> None:
    """Write a model for another runtime."""
    from rnnlm.formats.onnx import export_onnx

    export_onnx(model_path, out, layout)
