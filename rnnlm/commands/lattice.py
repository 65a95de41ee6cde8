"""rnnlm lattice"""

from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import rnnlm
from rnnlm import defaults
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


@click.command("lattice", context_settings={"show_default": True})
@click.argument("paths", metavar="LATTICE...", type=PATH, nargs=-1, required=True)
@models_option()
@click.option("--words", "words_path", type=PATH, help="Kaldi's words.txt, which its archives need.")
@click.option("--old-lm", "old_lm_path", type=PATH, help="The ARPA model whose costs are in the graph costs.")
@click.option("--out", metavar="PATH", help="Write the rescored lattices to this file or directory.")
@click.option(
    "--lm-weight", type=float, help="The new model's share.  [default: 0.5, or 1 with no LM scores]"
)
@click.option("--acoustic-scale", type=float, help="[default: 1 / an SLF's lmscale, or else 0.1]")
@click.option("--word-penalty", type=float, help="[default: an SLF's -wdpenalty / lmscale, or else 0]")
@click.option("--ignore", metavar="WORD", multiple=True, help="A label, such as !SIL, that is not a word.")
@click.option(
    "--beam",
    type=click.FloatRange(min=0),
    help="Drop paths that look this much worse than the best.  [default: 12 * lm-weight, at least 6]",
)
@click.option(
    "--max-states",
    type=click.IntRange(min=1),
    default=defaults.LATTICE_STATES,
    help="The most histories at one depth of a lattice.",
)
@click.option(
    "--order",
    type=click.IntRange(min=1),
    default=defaults.LATTICE_ORDER,
    help="Merge histories that an n-gram model of this order would not tell apart.",
)
@click.option("--exact", is_flag=True, help="Prune and merge nothing. For small lattices.")
@tuning_options
@mode_option("each utterance's best path")
@unk_penalty_option
@arpa_options
@device_options
def command(
    paths: tuple[Path, ...],
    model_paths: tuple[Path, ...],
    model_weights: tuple[float, ...] | None,
    words_path: Path | None,
    old_lm_path: Path | None,
    out: str | None,
    ref: Path | None,
    tune: bool,
    save_weights: Path | None,
    weights_path: Path | None,
    mode: Any,
    unk_penalty: float,
    arpa_path: Path | None,
    arpa_weight: float,
    device: str,
    precision: Any,
    threads: int | None,
    **settings: Any,
) -> None:
    """Rescore lattices, and print their best paths.

    Each LATTICE is an HTK SLF file or a Kaldi archive. Prints `utt w1 w2 ...` for the path with the lowest

    \b
    acoustic-scale * acoustic + graph + lm-weight * (-ln P - old) + word-penalty * words

    where `old` is the cost under --old-lm, or else `graph`.
    """
    from msgspec.structs import asdict

    from rnnlm.decoding.lattices.tuning import ErrorCounter, tune_search
    from rnnlm.decoding.word_errors import error_rate
    from rnnlm.files import write_outputs
    from rnnlm.formats.lattices.files import LatticeWriter
    from rnnlm.formats.nbest import References
    from rnnlm.formats.weights import LatticeWeights, format_weights, read_weights

    require("arpa_path", "arpa_weight")
    require("ref", "tune")
    require("tune", "save_weights")
    if settings["exact"] and any(map(was_given, ("beam", "max_states", "order"))):
        raise click.UsageError("--exact takes no --beam, --max-states or --order")
    if weights_path:
        saved = asdict(read_weights(weights_path, LatticeWeights))
        settings |= {name: weight for name, weight in saved.items() if settings[name] is None}
    others = [path for path in (words_path, old_lm_path, arpa_path, ref, *model_paths) if path]
    writer = (
        LatticeWriter(out, paths, [*others, *filter(None, [weights_path, save_weights])]) if out else None
    )
    lattices: Iterable[rnnlm.Lattice] = rnnlm.read_lattices(paths, words_path)
    search = rnnlm.Search(old_lm=rnnlm.ArpaModel(old_lm_path) if old_lm_path else None, **settings)
    model = rnnlm.load(
        model_paths, weights=model_weights, device=device, precision=precision, threads=threads
    )
    arpa = rnnlm.ArpaModel(arpa_path) if arpa_path else None
    rescorer = model.lattice_rescorer(mode=mode, unk_penalty=unk_penalty, arpa=arpa, arpa_weight=arpa_weight)
    if ref:
        references = References(ref, rescorer.markers)
        counter = ErrorCounter(references, rescorer.markers)
    if tune:
        lattices = [*lattices]
        search = tune_search(rescorer, lattices, search, counter)
        weights = search.weights(lattices[0])
        options = (f"--{name.replace('_', '-')} {weight}" for name, weight in asdict(weights).items())
        click.echo(f"tuned: {' '.join(options)}", err=True)
        if save_weights:
            write_outputs({save_weights: format_weights(weights)}, [*paths, *others])

    utterances: list[str] = []
    errors: Counter[str] = Counter()
    with writer or nullcontext():
        for searched in rescorer.batches(lattices, search):
            results = searched.results()
            if ref:
                errors.update(counter.totals(searched, [result.words for result in results]))
                utterances += [result.utterance for result in results]
            print_lines(" ".join([result.utterance, *result.words]) for result in results)
            for result in results:
                if not len(result.expansion.sources):
                    click.echo(f"warning: {result.lattice.fault('the lattice has no path')}", err=True)
                if writer:
                    writer.write(result.lattice, result.encode())
    if ref:
        words = references.word_count(utterances)
        for name, count in errors.items():
            click.echo(error_rate(name, count, words), err=True)
