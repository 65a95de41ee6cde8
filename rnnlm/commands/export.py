"""rnnlm export"""

from pathlib import Path

import click

from rnnlm.commands.options import PATH, model_option


@click.command("export")
@model_option()
@click.option("--format", type=click.Choice(["onnx"]), default="onnx", show_default=True, expose_value=False)
@click.option("--out", type=PATH, required=True, help="The file to write.")
def command(model_path: Path, out: Path) -> None:
    """Write a model for another runtime."""
    from rnnlm.formats.onnx import export_onnx

    export_onnx(model_path, out)
