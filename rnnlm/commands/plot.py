"""rnnlm plot"""

from pathlib import Path

import click

from rnnlm.commands.options import PATH


@click.command("plot")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, required=True, help="The picture to write: .png, .svg or .pdf.")
@click.option("--title", help="A line above the picture.")
def command(runs: tuple[Path, ...], out: Path, title: str | None) -> None:
    """Draw learning curves.

    Shows the perplexity and the learning rate of each RUN, a run directory, by epoch.
    """
    from rnnlm.plot import plot_runs

    plot_runs(runs, out, title)
