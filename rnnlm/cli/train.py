"""rnnlm train"""

import click

import rnnlm
from rnnlm.training.signals import StopRequests


@click.command("train")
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
def command(source: str, overrides: tuple[str, ...], profile: bool) -> None:
    """Train a model, or continue the run that `out` holds.

    Prints a line for each epoch: its number, learning rate, training perplexity and validation perplexity.
    Exit status 75 means that a signal or train.max_seconds stopped it: run the same command again.
    """
    # Before the imports, so that even an early signal gives status 75.
    with StopRequests():
        from rnnlm.training.progress import EpochResult

        def print_epoch(result: EpochResult) -> None:
            click.echo(f"Epoch {result.epoch}: {result.lrate:f} {result.train_ppl:f} {result.val_ppl:f}")

        rnnlm.train(source, overrides, profile=profile, on_epoch=print_epoch)
