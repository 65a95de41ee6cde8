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


def together(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def model_option(required: bool = True) -> Decorator:
    """For commands that take one model. Left to itself, click would drop all but the last."""

    def only_one(context: click.Context, _: click.Parameter, paths: tuple[Path, ...]) -> Path | None:
        if len(paths) > 1:
            raise click.UsageError(f"{context.info_name} takes one --model, not {len(paths)}")
        return paths[0] if paths else None

    return click.option(
        "--model",
        "model_path",
        type=PATH,
        required=required,
        multiple=True,
        callback=only_one,
        help="A model file, or a run directory.",
    )


def models_option(required: bool = True) -> Decorator:
    def numbers(context: click.Context, _: click.Parameter, text: str | None) -> tuple[float, ...] | None:
        try:
            return None if text is None else tuple(map(float, text.split(",")))
        except ValueError:
            raise click.BadParameter(f"expected numbers such as 0.7,0.3, not {text!r}") from None

    return together(
        click.option(
            "--model",
            "model_paths",
            type=PATH,
            required=required,
            multiple=True,
            help="A model file, or a run directory. Repeat it to mix several.",
        ),
        click.option(
            "--model-weights", metavar="W,W...", callback=numbers, help="Each model's share.  [default: even]"
        ),
    )


def mode_option(carried: str) -> Decorator:
    return click.option(
        "--mode",
        type=click.Choice(["sentence", "stream"]),
        default="sentence",
        show_default=True,
        help=f"In a stream, the state carries from {carried} to the next.",
    )


device_options = together(
    click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N."),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        default="float32",
        show_default=True,
    ),
    click.option("--threads", type=click.IntRange(min=1), help="CPU threads.  [default: the job's cores]"),
)
arpa_options = together(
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
tuning_options = together(
    click.option("--ref", type=PATH, help="References, `utt w1 w2 ...`: report word error rates."),
    click.option("--tune", is_flag=True, help="Search for the weights that make the fewest errors on --ref."),
    click.option("--save-weights", type=PATH, help="Write the weights that --tune finds to this file."),
    click.option("--weights", "weights_path", type=PATH, help="Use the weights that --save-weights wrote."),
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
