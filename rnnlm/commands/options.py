"""What the commands that use a trained model have in common."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from rnnlm import defaults
from rnnlm.precision import PRECISIONS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path, readable=False)


def _together(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def model_option(required: bool = True) -> Decorator:
    return click.option(
        "--model", "model_path", type=PATH, required=required, help="A model file, or a run directory."
    )


device_options = _together(
    click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N."),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        default="float32",
        show_default=True,
    ),
    click.option("--threads", type=click.IntRange(min=1), help="CPU threads.  [default: the job's cores]"),
)
arpa_options = _together(
    click.option("--arpa", "arpa_path", type=PATH, help="An n-gram model to mix with, word by word."),
    click.option(
        "--arpa-weight",
        type=click.FloatRange(0, 1),
        default=defaults.ARPA_WEIGHT,
        show_default=True,
        help="The n-gram model's share.",
    ),
)
unk_penalty_option = click.option(
    "--unk-penalty",
    type=click.FloatRange(min=0),
    default=defaults.UNK_PENALTY,
    show_default=True,
    help="Taken off the ln P of each unknown word.",
)


def was_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def require(needed: str, *dependents: str) -> None:
    """Refuse options that would be ignored without another. They go by their parameters' names."""
    flags = {parameter.name: parameter.opts[0] for parameter in click.get_current_context().command.params}
    for name in dependents:
        if was_given(name) and not was_given(needed):
            raise click.UsageError(f"{flags[name]} needs {flags[needed]}")


def print_lines(lines: Iterable[str]) -> None:
    """In UTF-8 whatever the locale, and at once, since a program may be waiting for them."""
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()
