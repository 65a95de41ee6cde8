"""rnnlm sample"""

from pathlib import Path
from typing import Any

import click

import rnnlm
from rnnlm import defaults
from rnnlm.commands.options import device_options, model_option, print_lines


@click.command("sample", context_settings={"show_default": True})
@model_option()
@click.option("--count", "-n", type=click.IntRange(min=0), default=1, help="How many sentences.")
@click.option("--prompt", default="", help="The words that each sentence begins with.")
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
    **device: Any,
) -> None:
    """Generate text, one sentence a line."""
    from rnnlm.decoding.sampling import Sampler

    sampler = Sampler(temperature, top_k, top_p)
    for sentence in rnnlm.load(model_path, **device).sample_stream(count, sampler, prompt, seed, max_length):
        print_lines([sentence])
