"""rnnlm rescore"""

from pathlib import Path
from typing import Any

import click

import rnnlm
from rnnlm.commands.options import (
    PATH,
    arpa_options,
    device_options,
    mode_option,
    models_option,
    print_lines,
    require,
    tuning_options,
    unk_penalty_option,
    was_given,
)
from rnnlm.errors import InputError


@click.command("rescore", context_settings={"show_default": True})
@click.argument("nbest", type=PATH)
@models_option()
@click.option(
    "--nbest-format",
    "form",
    type=click.Choice(["kaldi", "mikolov"]),
    help="Ids are utt-1, utt-2..., or the utterance's own on each line.  [default: whichever is plain]",
)
@click.option(
    "--cost",
    "costs",
    metavar="FILE[:WEIGHT]",
    multiple=True,
    help="First-pass costs, `utt-N cost`, lower being better. Repeat it for several files.",
)
@click.option("--lm-weight", type=float, default=1.0, help="The weight of the model's cost, -ln P.")
@click.option("--word-penalty", type=float, default=0.0, help="The cost of each word.")
@tuning_options
@mode_option("each utterance's winner")
@unk_penalty_option
@arpa_options
@device_options
def command(
    nbest: Path,
    model_paths: tuple[Path, ...],
    model_weights: tuple[float, ...] | None,
    form: Any,
    costs: tuple[str, ...],
    lm_weight: float,
    word_penalty: float,
    ref: Path | None,
    tune: bool,
    save_weights: Path | None,
    weights_path: Path | None,
    mode: str,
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

    import numpy as np

    from rnnlm.decoding.rescoring import Candidates, score_lists, tune_weights
    from rnnlm.decoding.scoring import Scorer
    from rnnlm.decoding.word_errors import edit_distance, error_rate
    from rnnlm.files import write_outputs
    from rnnlm.formats.nbest import References, read_costs, read_nbest
    from rnnlm.formats.weights import RescoreWeights, format_weights

    require("arpa_path", "arpa_weight")
    require("ref", "tune")
    require("tune", "save_weights")
    files = [*map(_file_and_weight, costs)]
    weights = _weights([weight for _, weight in files], lm_weight, word_penalty, weights_path)
    model = rnnlm.load(model_paths, weights=model_weights, **device)
    markers = model.vocabulary.markers
    lists = read_nbest(nbest, form, markers)
    first_pass = [read_costs(path, lists) for path, _ in files]
    if ref:
        references = References(ref, markers)
        wanted = zip(references.of(lists.utterances, lists.name), lists.sizes, strict=True)
        by_row = [words for words, size in wanted for _ in range(size)]
        errors = np.array([*map(edit_distance, by_row, lists.spoken)])
        words = references.word_count(lists.utterances)
    models = model.interpolation(unk_penalty, rnnlm.ArpaModel(arpa_path) if arpa_path else None, arpa_weight)

    def scored(weights: list[float]) -> Candidates:
        return score_lists(Scorer(models), lists, first_pass, weights if mode == "stream" else None)

    candidates = scored(weights)
    if tune:
        tuned = tune_weights(candidates, errors, weights)
        # In a stream, other winners give other scores.
        again = scored(tuned) if mode == "stream" else candidates
        if errors[again.choose(tuned)].sum() <= errors[candidates.choose(weights)].sum():
            candidates, weights = again, tuned
        pairs = zip(files, weights, strict=False)
        options = [f"--cost {shlex.quote(f'{path}:{weight}')}" for (path, _), weight in pairs]
        options += [f"--lm-weight {weights[-2]}", f"--word-penalty {weights[-1]}"]
        click.echo(f"tuned: {' '.join(options)}", err=True)
    if save_weights:
        inputs = [path for path in (nbest, ref, arpa_path, *model_paths, *dict(files)) if path]
        write_outputs({save_weights: format_weights(RescoreWeights(weights[:-2], *weights[-2:]))}, inputs)

    best = candidates.choose(weights)
    winners = zip(lists.utterances, best, strict=True)
    print_lines(" ".join([name, *lists.words[row]]) for name, row in winners)
    if ref:
        oracle = np.minimum.reduceat(errors, lists.starts)
        for name, counts in (
            ("first pass", errors[lists.starts]),
            ("rescored", errors[best]),
            ("oracle", oracle),
        ):
            click.echo(error_rate(name, counts.sum(), words), err=True)


def _file_and_weight(option: str) -> tuple[Path, float | None]:
    name, colon, weight = option.rpartition(":")
    if not colon or Path(option).exists():
        return Path(option), None
    try:
        return Path(name), float(weight)
    except ValueError:
        raise click.UsageError(
            f"--cost {option}: there is no such file, and {weight!r} is no weight"
        ) from None


def _weights(
    costs: list[float | None], lm_weight: float, word_penalty: float, path: Path | None
) -> list[float]:
    """Each weight from its option, or else from the file, or else its default."""
    from rnnlm.formats.weights import RescoreWeights, read_weights

    saved = RescoreWeights([1.0] * len(costs), lm_weight, word_penalty)
    if path:
        saved = read_weights(path, RescoreWeights)
        if len(saved.costs) != len(costs):
            raise InputError(f"{path} was tuned with {len(saved.costs)} --cost files, not {len(costs)}")
    return [
        *(other if given is None else given for given, other in zip(costs, saved.costs, strict=True)),
        lm_weight if was_given("lm_weight") else saved.lm_weight,
        word_penalty if was_given("word_penalty") else saved.word_penalty,
    ]
