"""The command line. Each command parses, calls one function and prints.

Command modules import nothing heavy at the top, so that --help is instant.
"""

import importlib
import logging
import os
import signal
import sys

import click

from rnnlm import __version__
from rnnlm.errors import RnnlmError

COMMANDS = ("train", "eval", "score", "rescore", "sample", "vocab", "export", "plot", "info", "data")


class _Commands(click.Group):
    """Finds each command as `command` in the module of its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"rnnlm.cli.{cmd_name}").command if cmd_name in COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="rnnlm")
def group() -> None:
    """Train recurrent language models, and put them to work."""


def main() -> None:
    # Ends quietly under `| head`, as other filters do.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    logger = logging.getLogger("rnnlm")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        group.main(prog_name="rnnlm", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        # A shell leaves its loop only when the child dies of the signal itself.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
    except RnnlmError as error:
        click.echo(f"rnnlm: {error}", err=True)
        sys.exit(error.exit_status)
    except (OSError, MemoryError) as error:
        click.echo(f"rnnlm: {str(error) or 'out of memory'}", err=True)
        sys.exit(1)
