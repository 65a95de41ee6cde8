"""rnnlm eval"""

from pathlib import Path
from typing import Any

import click

import rnnlm
from rnnlm.cli.options import (
    PATH,
    arpa_options,
    device_options,
    model_option,
    print_lines,
    require,
    was_given,
)
from rnnlm.errors import InputError
from rnnlm.inference import defaults


@click.command("eval", context_settings={"show_default": True})
@click.argument("texts", metavar="TEXT...", nargs=-1)
@model_option(required=False)
@click.option("--config", "source", help="In place of --model and TEXT: that run's best model on data.test.")
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change a key of --config.")
@click.option("--json", "as_json", is_flag=True, help="Print an object for each file, with the counts.")
@click.option("--mode", type=click.Choice(["sentence", "stream"]), help="[default: as the model was trained]")
@arpa_options
@click.option("--tune-arpa", metavar="VALID", type=PATH, help="Use the weight that is best on this text.")
@click.option("--dynamic", is_flag=True, help="Learn from each word after scoring it.")
@click.option("--dynamic-rate", type=click.FloatRange(min=0), default=defaults.DYNAMIC_RATE)
@click.option(
    "--dynamic-decay",
    type=click.FloatRange(0, 1),
    default=defaults.DYNAMIC_DECAY,
    help="The share of the way back to the trained weights at each step.",
)
@click.option(
    "--dynamic-window", type=click.IntRange(min=1), default=defaults.DYNAMIC_WINDOW, help="Tokens a step."
)
@device_options
def command(
    texts: tuple[str, ...],
    model_path: Path | None,
    source: str | None,
    overrides: tuple[str, ...],
    as_json: bool,
    mode: Any,
    arpa_path: Path | None,
    arpa_weight: float | None,
    tune_arpa: Path | None,
    dynamic: bool,
    dynamic_rate: float,
    dynamic_decay: float,
    dynamic_window: int,
    **device: Any,
) -> None:
    """Measure perplexity.

    Prints FILE<TAB>PERPLEXITY for each TEXT, and the counts on standard error. A TEXT of - is standard input.
    """
    require("source", "overrides")
    require("arpa_path", "arpa_weight", "tune_arpa")
    require("dynamic", "dynamic_rate", "dynamic_decay", "dynamic_window")
    if tune_arpa and was_given("arpa_weight"):
        raise click.UsageError("give --arpa-weight or --tune-arpa, not both")
    if source is not None and model_path is None:
        model_path, texts = _from_config(source, overrides, texts, device)
    elif source is not None or model_path is None or not (texts or tune_arpa):
        raise click.UsageError("give --model and TEXT, or else --config")

    model = rnnlm.load(model_path, **device)
    learning = dynamic and rnnlm.Dynamic(rate=dynamic_rate, decay=dynamic_decay, window=dynamic_window)
    arpa = rnnlm.ArpaModel(arpa_path) if arpa_path else None
    if tune_arpa:
        tuned = model.perplexity(tune_arpa, mode=mode, dynamic=learning, arpa=arpa, arpa_weight=None)
        arpa_weight = tuned.arpa_weight
        click.echo(f"best on {tune_arpa}: --arpa-weight {arpa_weight} (perplexity {tuned.ppl:.2f})", err=True)
        if not texts:
            _report(tuned, as_json)
    for text in texts:
        result = model.perplexity(text, mode=mode, dynamic=learning, arpa=arpa, arpa_weight=arpa_weight)
        _report(result, as_json)


def _from_config(
    source: str, overrides: tuple[str, ...], texts: tuple[str, ...], device: dict[str, Any]
) -> tuple[Path, tuple[str, ...]]:
    """The run's directory and the texts. The run's device and threads stand in for those not given."""
    from rnnlm.config_file import load_config
    from rnnlm.data_files import data_path

    config = load_config(source, overrides)
    device.update({name: getattr(config, name) for name in ("device", "threads") if not was_given(name)})
    if texts:
        return Path(config.out), texts
    if config.data.test is None:
        raise InputError(f"{source} has no data.test: set it, or name a TEXT")
    return Path(config.out), (str(data_path(config, config.data.test)),)


def _report(result: "rnnlm.Evaluation", as_json: bool) -> None:
    import json
    from dataclasses import asdict

    fields = {name: value for name, value in asdict(result).items() if value is not None}
    print_lines([json.dumps(fields) if as_json else f"{result.file}\t{result.ppl:f}"])
    counts = (
        f"{result.file}: {result.sentences:,} sentences, {result.words:,} words, {result.tokens:,} tokens, "
        f"{result.oovs:,} OOVs ({result.oovs / max(result.tokens - result.sentences, 1):.2%}); "
        f"perplexity {result.ppl_known:.2f} without the OOVs"
    )
    if result.ppl_word is not None:
        counts += f", {result.ppl_word:.2f} per word; {result.bits_per_character:.4f} bits per character"
    click.echo(counts, err=True)
