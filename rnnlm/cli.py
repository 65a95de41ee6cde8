"""The command line: the group, `train` and `eval`. The other commands are in commands/.

Nothing heavy is imported at the top, so that --help is instant.
"""

import importlib
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

import rnnlm
from rnnlm import defaults
from rnnlm.commands.options import (
    PATH,
    arpa_options,
    device_options,
    model_option,
    print_lines,
    require,
    was_given,
)
from rnnlm.commands.streams import outlive_output, prepare_streams
from rnnlm.errors import InputError, RnnlmError
from rnnlm.training.signals import exit_on_signals

OTHER_COMMANDS = ("score", "rescore", "sample", "vocab", "export", "plot", "info", "data")


class _Commands(click.Group):
    """Finds each of the other commands as `command` in the module of its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *OTHER_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in OTHER_COMMANDS:
            return importlib.import_module(f"rnnlm.commands.{cmd_name}").command
        return self.commands.get(cmd_name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(rnnlm.__version__, prog_name="rnnlm")
def group() -> None:
    """Train recurrent language models, and put them to work."""


@group.command()
@click.option(
    "--config",
    "source",
    required=True,
    metavar="FILE_OR_RECIPE",
    help="A TOML file, a recipe that `rnnlm info` lists, or a run directory.",
)
@click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a key, as in train.lrate=10."
)
@click.option("--profile", is_flag=True, help="End with a table of the time spent in each operation.")
def train(source: str, overrides: tuple[str, ...], profile: bool) -> None:
    """Train a model, or continue the run that `out` holds.

    Prints a line for each epoch: its number, learning rate, training perplexity and validation perplexity.
    Exit status 75 means that a signal or train.max_seconds stopped it: run the same command again.
    """

    def print_epoch(result: "rnnlm.EpochResult") -> None:
        click.echo(f"Epoch {result.epoch}: {result.lrate:f} {result.train_ppl:f} {result.val_ppl:f}")

    outlive_output()
    exit_on_signals()
    rnnlm.train(source, overrides, profile=profile, on_epoch=print_epoch)


@group.command("eval", context_settings={"show_default": True})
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
def evaluate(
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
    from rnnlm.config.data_files import data_path
    from rnnlm.config.parse import load_config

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


def main() -> None:
    prepare_streams()
    logger = logging.getLogger("rnnlm")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        group.main(prog_name="rnnlm", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort as error:
        if isinstance(error.__cause__, EOFError):  # click takes this for the user's doing too
            raise error.__cause__ from None
        # A shell leaves its loop only when the child dies of the signal itself.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
    except RnnlmError as error:
        click.echo(f"rnnlm: {error}", err=True)
        sys.exit(error.exit_status)
    except (OSError, MemoryError) as error:
        click.echo(f"rnnlm: {str(error) or 'out of memory'}", err=True)
        sys.exit(1)
