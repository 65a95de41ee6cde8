"""The options of `rnnlm eval`, and how they become its models, texts and settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

import rnnlm
from rnnlm import defaults
from rnnlm.commands.options import arpa_options, require, together, was_given
from rnnlm.errors import InputError

if TYPE_CHECKING:
    from rnnlm.evaluation.scoring import Settings

_SHARE = click.FloatRange(0, 1)

settings_options = together(
    click.option(
        "--mode", type=click.Choice(["sentence", "stream"]), help="[default: as the model was trained]"
    ),
    click.option("--ids/--no-ids", default=None, help="Whether each line starts with an utterance id."),
    click.option("--temperature", type=float, help="Divides the logits.  [default: 1]"),
    arpa_options,
    click.option("--cache", is_flag=True, help="Mix in a neural cache of the text so far."),
    click.option(
        "--cache-size", type=click.IntRange(min=1), help=f"Tokens.  [default: {defaults.CACHE_SIZE}]"
    ),
    click.option(
        "--cache-sharpness",
        type=float,
        help=f"How much more the most similar states count.  [default: {defaults.CACHE_SHARPNESS:g}]",
    ),
    click.option("--cache-weight", type=_SHARE, help="The cache's share.  [default: follows the text]"),
    click.option("--dynamic", is_flag=True, help="Learn from each word after scoring it."),
    click.option("--dynamic-rate", type=click.FloatRange(min=0), help="[default: follows the text]"),
    click.option(
        "--dynamic-decay",
        type=_SHARE,
        help=f"Each step's pull back to the trained weights.  [default: {defaults.DYNAMIC_DECAY}]",
    ),
    click.option(
        "--dynamic-weight",
        type=_SHARE,
        help="The adapted model's share, beside the static one.  [default: follows the text; 1 with a rate]",
    ),
    click.option(
        "--dynamic-window",
        type=click.IntRange(min=1),
        default=defaults.DYNAMIC_WINDOW,
        show_default=True,
        help="Tokens a step.",
    ),
)


class EvalJob(NamedTuple):
    models: "rnnlm.Ensemble"
    texts: tuple[str, ...]
    settings: "Settings"
    tune_on: Path | None
    only_arpa_weight: bool


def parse_eval_options(
    texts: tuple[str, ...],
    model_paths: tuple[Path, ...],
    model_weights: tuple[float, ...] | None,
    source: str | None,
    overrides: tuple[str, ...],
    tune: Path | None,
    tune_arpa: Path | None,
    **options: Any,
) -> EvalJob:
    require("source", "overrides")
    require("arpa_path", "arpa_weight", "tune_arpa")
    if tune_arpa and (tune or was_given("arpa_weight")):
        raise click.UsageError(f"give {'--tune' if tune else '--arpa-weight'} or --tune-arpa, not both")
    if source is not None and not model_paths:
        model_paths, texts = _from_config(source, overrides, texts, options)
    elif source is not None or not model_paths or not (texts or tune or tune_arpa):
        raise click.UsageError("give --model and TEXT, or else --config")
    device = {name: options.pop(name) for name in ("device", "precision", "threads")}
    settings = _settings(model_weights=model_weights, **options)
    models = rnnlm.load(model_paths, weights=model_weights, **device)
    return EvalJob(models, texts, settings, tune or tune_arpa, tune_arpa is not None)


def _from_config(
    source: str, overrides: tuple[str, ...], texts: tuple[str, ...], options: dict[str, Any]
) -> tuple[tuple[Path], tuple[str, ...]]:
    """The run's directory and the texts. Where `options` are not given, the run's stand in for them."""
    from rnnlm.config.data_files import data_path
    from rnnlm.config.parse import load_config

    config = load_config(source, overrides)
    of_run = {"device": config.device, "threads": config.threads, "ids": config.data.ids}
    options.update({name: value for name, value in of_run.items() if not was_given(name)})
    if texts:
        return (Path(config.out),), texts
    if config.data.test is None:
        raise InputError(f"{source} has no data.test: set it, or name a TEXT")
    return (Path(config.out),), (str(data_path(config, config.data.test)),)


def _settings(arpa_path: Path | None, arpa_weight: float, **options: Any) -> "Settings":
    from rnnlm.evaluation.cache import Cache
    from rnnlm.evaluation.dynamic import Dynamic
    from rnnlm.evaluation.scoring import Settings
    from rnnlm.formats.arpa import ArpaModel

    for flag, kind in (("dynamic", Dynamic), ("cache", Cache)):
        names = [name for name in options if name.startswith(f"{flag}_")]
        require(flag, *names)
        keys = {name.removeprefix(f"{flag}_"): options.pop(name) for name in names}
        options[flag] = kind(**keys) if options[flag] else None
    return Settings(
        arpa=ArpaModel(arpa_path) if arpa_path else None,
        arpa_weight=arpa_weight if was_given("arpa_weight") else None,
        **options,
    )
