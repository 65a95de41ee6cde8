"""Learning curves: the perplexity and the rate of some runs, by epoch."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rnnlm.corpus.text import read_lines
from rnnlm.errors import InputError, import_extra
from rnnlm.files import METRICS, write_outputs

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


class _Epoch(msgspec.Struct):
    epoch: int
    lrate: float
    train_ppl: float
    val_ppl: float


def plot_runs(runs: Sequence[Path], out: Path, title: str | None = None) -> None:
    """Each run is its directory, or its metrics file."""
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"--out: {out} must end in {', '.join(FORMATS[:-1])} or {FORMATS[-1]}")
    files = [run / METRICS if run.is_dir() else run for run in runs]
    histories = [*map(_read_epochs, files)]
    picture = io.BytesIO()
    with import_extra("matplotlib", "plot").rc_context(_STYLE):
        _draw(_names(files), histories, title).savefig(picture, format=out.suffix[1:].lower(), dpi=150)
    write_outputs({out: picture.getvalue()}, files)


def _read_epochs(path: Path) -> list[_Epoch]:
    epochs = []
    for number, line in enumerate(read_lines(path), 1):
        try:
            epochs += [msgspec.json.decode(line, type=_Epoch)] if line.strip() else []
        except msgspec.DecodeError as error:
            raise InputError(f"{path}, line {number}: these are not an epoch's metrics ({error})") from error
    if not epochs:
        raise InputError(f"{path} holds no finished epoch yet")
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

    figure = Figure(figsize=(8, 5.5), layout="constrained")
    perplexity, rate = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    count = len(histories)
    colours = colormaps["tab10"].colors if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count))  # type: ignore[attr-defined]
    tables = [np.array([*map(msgspec.structs.astuple, history)]).T for history in histories]
    lowest = max(min(table[2:].min() for table in tables), 1)
    highest = min(max(table[2:].max() for table in tables), lowest * WIDEST_RANGE)
    handles, labels = [], []
    for name, (epochs, rates, training, validation), colour in zip(names, tables, colours, strict=False):
        style = {"color": colour, "marker": "o" if len(epochs) <= MARKED_EPOCHS else ""}
        handles += perplexity.plot(epochs, validation.clip(1, 10 * highest), **style)
        perplexity.plot(
            epochs, training.clip(1, 10 * highest), linestyle="--", linewidth=1, alpha=0.6, **style
        )
        rate.plot(epochs, rates, drawstyle="steps-mid", **style)
        labels.append(f"{name}: best {validation.min():.4g}")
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
