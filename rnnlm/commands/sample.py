"""rnnlm sample"""

from pathlib import Path
from typing import Any

import click

import rnnlm
from rnnlm import defaults
from rnnlm.commands.options import device_options, model_option, print_lines, was_given


@click.command("sample", context_settings={"show_default": True})
@model_option()
@click.option("--count", "-n", type=click.IntRange(min=0), default=1, help="How many sentences or passages.")
@click.option("--prompt", default="", help="The text that each begins with.")
@click.option("--temperature", type=click.FloatRange(min=0), default=1.0, help="0 takes the likeliest word.")
@click.option("--top-k", type=click.IntRange(min=1), help="Draw from only this many of the likeliest words.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Draw from the fewest words that hold this much of the probability.",
)
@click.option("--seed", type=click.IntRange(min=0), help="Makes the output repeatable.")
@click.option(
    "--max-length",
    type=click.IntRange(min=1),
    default=defaults.SAMPLE_LENGTH,
    help="Cut a sentence off after drawing this many units.",
)
@click.option(
    "--length", type=click.IntRange(min=1), help="Draw a passage of this many units, across line ends."
)
@device_options
def command(
    model_path: Path,
    count: int,
    prompt: str,
    temperature: float,
    top_k: int | None,
    top_p: float,
    seed: int | None,
    max_length: int,
    length: int | None,
    **device: Any,
) -> None:
    """Generate text, one sentence a line, or with --length a passage."""
    from rnnlm.decoding.sampling import Sampler

    if length and was_given("max_length"):
        raise click.UsageError("give --length or --max-length, not both")
    sampler, model = Sampler(temperature, top_k, top_p), rnnlm.load(model_path, **device)
    for text in model.sample_stream(count, sampler, prompt, seed, max_length, length):
        print_lines([text])
