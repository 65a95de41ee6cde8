"""rnnlm rescore"""

from pathlib import Path
from typing import Any

import click

import rnnlm
from rnnlm.commands.options import (
    PATH,
    arpa_options,
    device_options,
    model_option,
    print_lines,
    require,
    unk_penalty_option,
)


@click.command("rescore", context_settings={"show_default": True})
@click.argument("nbest", type=PATH)
@model_option()
@click.option(
    "--cost",
    "costs",
    metavar="FILE[:WEIGHT]",
    multiple=True,
    help="First-pass costs, `utt-N cost`, lower being better. Repeat it for several files.",
)
@click.option("--lm-weight", type=float, default=1.0, help="The weight of the model's cost, -ln P.")
@click.option("--word-penalty", type=float, default=0.0, help="The cost of each word.")
@click.option("--ref", type=PATH, help="References, `utt w1 w2 ...`: report word error rates.")
@click.option("--tune", is_flag=True, help="Search for the weights that make the fewest errors on --ref.")
@unk_penalty_option
@arpa_options
@device_options
def command(
    nbest: Path,
    model_path: Path,
    costs: tuple[str, ...],
    lm_weight: float,
    word_penalty: float,
    ref: Path | None,
    tune: bool,
    unk_penalty: float,
    arpa_path: Path | None,
    arpa_weight: float,
    **device: Any,
) -> None:
    """Choose the best hypothesis of each utterance.

    NBEST has lines `utt-N w1 w2 ...`. Prints `utt w1 w2 ...` for the hypothesis whose weighted costs have
    the lowest sum.
    """
    import shlex

    from rnnlm.decoding.rescoring import Rescorer, Weights, total_errors, tune_weights
    from rnnlm.decoding.word_errors import count_errors
    from rnnlm.formats.nbest import read_costs, read_nbest, read_references

    require("arpa_path", "arpa_weight")
    require("ref", "tune")
    files = [*map(_file_and_weight, costs)]
    weights = Weights(tuple(weight for _, weight in files), lm_weight, word_penalty)
    lists = read_nbest(nbest)
    first_pass = [read_costs(path, lists) for path, _ in files]
    errors = count_errors(lists, read_references(ref, lists)) if ref else None

    model = rnnlm.load(model_path, **device)
    arpa = rnnlm.ArpaModel(arpa_path) if arpa_path else None
    logprobs = model.score(lists.sentences, unk_penalty=unk_penalty, arpa=arpa, arpa_weight=arpa_weight)
    rescorer = Rescorer(lists, first_pass, logprobs)
    if tune and errors is not None:
        weights = tune_weights(rescorer, errors, weights)
        pairs = zip(files, weights.costs, strict=True)
        options = [f"--cost {shlex.quote(f'{path}:{weight}')}" for (path, _), weight in pairs]
        options += [f"--lm-weight {weights.lm}", f"--word-penalty {weights.word_penalty}"]
        click.echo(f"tuned: {' '.join(options)}", err=True)

    best = zip(lists.utterances, rescorer.choose(weights), strict=True)
    print_lines(f"{utterance} {lists.sentences[row]}".rstrip() for utterance, row in best)
    if errors is not None:
        for name, count in total_errors(rescorer, errors, weights).items():
            share = f"{count / errors.words:.2%} ({count:,} errors in {errors.words:,} words)"
            click.echo(f"{name:<10} WER {share}", err=True)


def _file_and_weight(option: str) -> tuple[Path, float]:
    name, colon, weight = option.rpartition(":")
    if not colon or Path(option).exists():
        return Path(option), 1.0
    try:
        return Path(name), float(weight)
    except ValueError:
        raise click.UsageError(
            f"--cost {option}: there is no such file, and {weight!r} is no weight"
        ) from None
