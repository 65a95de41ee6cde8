"""Learning curves: the perplexity and the rate of some runs, by epoch."""

import io
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rnnlm.corpus.text import read_lines
from rnnlm.errors import InputError, import_extra
from rnnlm.files import METRICS, RUN_CONFIG, write_outputs

FORMATS = (".png", ".svg", ".pdf")
# A run that diverged leaves the picture at the top, rather than flattening the others.
WIDEST_RANGE = 100
MARKED_EPOCHS = 40

_STYLE = {
    # A run's name is text, even with a $ in it.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.9",
    "lines.markersize": 3.5,
}

logger = logging.getLogger("rnnlm")


class _Epoch(msgspec.Struct):
    epoch: int
    lrate: float
    train_ppl: float
    val_ppl: float
    val_ppl_word: float = math.nan
    val_bits_per_character: float = math.nan


def plot_runs(runs: Sequence[Path], out: Path, title: str | None = None) -> None:
    """Each run is its directory, or its metrics file."""
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"--out: {out} must end in {', '.join(FORMATS[:-1])} or {FORMATS[-1]}")
    files = [run / METRICS if run.is_dir() else run for run in runs]
    # A run that has only just started has no metrics file.
    begun = [
        not file.exists() and file.with_name(RUN_CONFIG).exists() and file.name == METRICS for file in files
    ]
    histories = {file: [] if empty else _read_epochs(file) for file, empty in zip(files, begun, strict=True)}
    drawn = {file: history for file, history in histories.items() if history}
    if not drawn:
        raise InputError(f"{files[0]} holds no finished epoch yet")
    for file in sorted(histories.keys() - drawn.keys()):
        logger.warning(f"warning: {file} holds no finished epoch yet, and is left out")
    picture = io.BytesIO()
    with import_extra("matplotlib", "plot").rc_context(_STYLE):
        _draw(_names([*drawn]), [*drawn.values()], title).savefig(
            picture, format=out.suffix[1:].lower(), dpi=150
        )
    write_outputs({out: picture.getvalue()}, files)


def _read_epochs(path: Path) -> list[_Epoch]:
    epochs = []
    for number, line in enumerate(read_lines(path), 1):
        try:
            epochs += [msgspec.json.decode(line, type=_Epoch)] if line.strip() else []
        except msgspec.DecodeError as error:
            raise InputError(f"{path}, line {number}: these are not an epoch's metrics ({error})") from error
    return epochs


def _names(files: list[Path]) -> list[str]:
    """As much of the end of each run's path as tells them apart."""
    paths = [(file.absolute().parent if file.name == METRICS else file).resolve().parts for file in files]
    length = 1
    while len({parts[-length:] for parts in paths}) < len(set(paths)):
        length += 1
    return [str(Path(*parts[-length:])) for parts in paths]


def _draw(names: list[str], histories: list[list[_Epoch]], title: str | None) -> Any:
    from matplotlib import colormaps, ticker
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    # Characters and pieces get a panel whose figures compare across units.
    has_bits = any(not math.isnan(history[-1].val_bits_per_character) for history in histories)
    figure = Figure(figsize=(8, 5.5 + 2 * has_bits), layout="constrained")
    perplexity, *bits, rate = figure.subplots(
        2 + has_bits, sharex=True, height_ratios=(3, *[2] * has_bits, 1)
    )
    count = len(histories)
    colours = colormaps["tab10"].colors if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count))  # type: ignore[attr-defined]
    tables = [np.array([*map(msgspec.structs.astuple, history)]).T for history in histories]
    lowest = max(min(table[2:4].min() for table in tables), 1)
    highest = min(max(table[2:4].max() for table in tables), lowest * WIDEST_RANGE)
    handles, labels = [], []
    for name, (epochs, rates, training, validation, per_word, per_character), colour in zip(
        names, tables, colours, strict=False
    ):
        style = {"color": colour, "marker": "o" if len(epochs) <= MARKED_EPOCHS else ""}
        handles += perplexity.plot(epochs, validation.clip(1, 10 * highest), **style)
        perplexity.plot(
            epochs, training.clip(1, 10 * highest), linestyle="--", linewidth=1, alpha=0.6, **style
        )
        rate.plot(epochs, rates, drawstyle="steps-mid", **style)
        best = validation.argmin()
        labels.append(f"{name}: best {validation[best]:.4g}")
        if bits and not math.isnan(per_character[best]):
            bits[0].plot(epochs, per_character, **style)
            bits[0].set(ylabel="bits per character")
            labels[-1] += f"; {per_character[best]:.3f} bits, {per_word[best]:.4g} per word"
    handles += [Line2D([], [], color="0.4"), Line2D([], [], color="0.4", linestyle="--", linewidth=1)]
    legend = {"loc": "upper right"} if count <= 6 else {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    perplexity.legend(handles, [*labels, "validation", "training"], fontsize="small", **legend)

    perplexity.set(ylabel="perplexity", yscale="log", ylim=(lowest / 1.05, highest * 1.05), title=title)
    wide = highest > 8 * lowest
    perplexity.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)) if wide else ticker.AutoLocator())
    all_rates = np.concatenate([table[1] for table in tables])
    spans_decades = 0 < 20 * all_rates.min() < all_rates.max()
    rate.set(xlabel="epoch", ylabel="learning rate", yscale="log" if spans_decades else "linear")
    rate.set_ylim(bottom=None if spans_decades else 0)
    rate.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    for axes in (perplexity, rate):
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    return figure
