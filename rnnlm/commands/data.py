"""rnnlm data"""

from pathlib import Path

import click


@click.group("data")
def command() -> None:
    """Get a standard corpus."""


@command.command()
@click.argument(
    "directory", metavar="[DIR]", default="data/ptb", type=click.Path(file_okay=False, path_type=Path)
)
def ptb(directory: Path) -> None:
    """Put the Penn Treebank in DIR (default data/ptb)."""
    from rnnlm.corpus.ptb import install_ptb

    install_ptb(directory)
    click.echo(f"The Penn Treebank is in {directory}", err=True)
