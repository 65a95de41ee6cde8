"""rnnlm info"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rnnlm.errors import RnnlmError

if TYPE_CHECKING:
    from rnnlm.corpus.vocab import Vocabulary
    from rnnlm.model.graph import Graph


@click.command("info")
@click.option("--model", type=click.Path(path_type=Path), help="A model file, or a run directory.")
@click.option("--config", "source", metavar="FILE_OR_RECIPE", help="The model that this config would train.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a key of --config.")
def command(model: Path | None, source: str | None, overrides: tuple[str, ...]) -> None:
    """Show a model's layers, shapes and parameter counts.

    With neither --model nor --config, show the devices and the recipes.
    """
    if model is not None and source is not None:
        raise click.UsageError("give --model or --config, not both")
    if overrides and source is None:
        raise click.UsageError("--set goes with --config")
    if model is not None:
        from rnnlm.model.file import SavedModel

        saved = SavedModel.read(model)
        _print_model(saved.graph, saved.vocabulary, saved.mode)
    elif source is not None:
        from rnnlm.config.data_files import require_data
        from rnnlm.config.parse import load_config
        from rnnlm.training.setup import plan_new_run

        config = load_config(source, overrides)
        require_data(config)
        plan = plan_new_run(config)
        _print_model(plan.graph, plan.vocabulary, plan.config.data.mode)
        click.echo(f"Chosen: {plan.record.chosen_settings()}", err=True)
    else:
        _print_devices()
        _print_recipes()


def _print_model(graph: "Graph", vocabulary: "Vocabulary", mode: str) -> None:
    import msgspec

    rows = [["layer", "type", "inputs", "size", "parameters", "settings"]]
    for name, layer in graph.layers.items():
        settings = " ".join(
            f"{key}={msgspec.json.encode(value).decode()}"
            for key, value in msgspec.to_builtins(layer.config).items()
            if key not in ("name", "type", "inputs", "size")
        )
        count = sum(math.prod(tensor.shape) for tensor in layer.tensors().values())
        inputs = ", ".join(layer.config.inputs)
        rows.append([name, layer.config.type, inputs, str(layer.size), f"{count:,}", settings])
    _print_table(rows)
    click.echo()
    _print_table([["tensor", "shape"], *([name, str(list(t.shape))] for name, t in graph.tensors.items())])
    classes = "" if vocabulary.class_starts is None else f" in {len(vocabulary.class_starts) - 1} classes"
    click.echo(f"\nVocabulary: {len(vocabulary):,}{classes}; unit: {vocabulary.unit}; mode: {mode}")
    click.echo(f"Parameters: {graph.parameter_count:,}")


def _print_devices() -> None:
    from rnnlm.backend import device_names, open_backend

    rows = []
    for device in device_names():
        try:
            backend = open_backend(device)
            rows.append([f"  {device}", f"{backend.description}; precision: {backend.precisions}"])
        except RnnlmError as error:
            rows.append([f"  {device}", f"not usable: {error}"])
    click.echo("Devices:")
    _print_table(rows)


def _print_recipes() -> None:
    from rnnlm.config.parse import RECIPES, recipe_names

    rows = []
    for name in recipe_names():
        first_line = (RECIPES / f"{name}.toml").read_text(encoding="utf-8").partition("\n")[0]
        rows.append([f"  {name}", first_line.removeprefix("#").strip() if first_line.startswith("#") else ""])
    click.echo("Recipes:")
    _print_table(rows)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
