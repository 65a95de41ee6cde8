"""The command line: the group, `train` and `eval`. The other commands are in commands/.

Nothing heavy is imported at the top, so that --help is instant.
"""

import importlib
import json
import keyword
import logging
import os
import signal
import sys
from typing import Any

import click

import rnnlm
from rnnlm.commands.eval_options import parse_eval_options, settings_options
from rnnlm.commands.options import PATH, device_options, models_option, print_lines
from rnnlm.commands.streams import outlive_output, prepare_streams
from rnnlm.errors import RnnlmError

OTHER_COMMANDS = (
    "score",
    "rescore",
    "lattice",
    "sample",
    "vocab",
    "export",
    "import",
    "plot",
    "info",
    "data",
)


class _Commands(click.Group):
    """Finds each of the other commands as `command` in the module of its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *OTHER_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in OTHER_COMMANDS:
            module = f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name
            return importlib.import_module(f"rnnlm.commands.{module}").command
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
    from rnnlm.training.signals import exit_on_signals

    def print_epoch(result: "rnnlm.EpochResult") -> None:
        click.echo(f"Epoch {result.epoch}: {result.lrate:f} {result.train_ppl:f} {result.val_ppl:f}")

    outlive_output()
    exit_on_signals()
    rnnlm.train(source, overrides, profile=profile, on_epoch=print_epoch)


@group.command("eval")
@click.argument("texts", metavar="TEXT...", nargs=-1)
@models_option(required=False)
@click.option("--config", "source", help="In place of --model and TEXT: that run's best model on data.test.")
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change a key of --config.")
@click.option("--json", "as_json", is_flag=True, help="Print an object for each file, with the counts.")
@click.option("--tune", metavar="VALID", type=PATH, help="Choose on this text each number not given.")
@click.option("--tune-arpa", metavar="VALID", type=PATH, help="The same, for --arpa-weight alone.")
@settings_options
@device_options
def evaluate(as_json: bool, **options: Any) -> None:
    """Measure perplexity.

    Prints FILE<TAB>PERPLEXITY for each TEXT, and the counts on standard error. A TEXT of - is standard input.
    """
    from rnnlm.evaluation.text import evaluate_texts

    models, texts, settings, tune_on, only_arpa_weight = parse_eval_options(**options)
    for result in evaluate_texts(models.members, texts, settings, tune_on, only_arpa_weight):
        print_lines([json.dumps(result.fields()) if as_json else f"{result.file}\t{result.ppl:f}"])
        click.echo(result.summary(), err=True)


def main() -> None:
    """Run a command. A failure becomes one line on standard error, and an exit status."""
    if sys.platform == "win32":
        sys.exit("rnnlm: this runs on Linux and macOS. On Windows, install it inside WSL")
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
