"""Recurrent language models: train them, and put them to work.

Whatever needs NumPy is imported on first use, so that `rnnlm --help` is instant.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, overload

from rnnlm.errors import InputError, RnnlmError, Stopped

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from pathlib import Path

    from rnnlm.api import Ensemble, Model
    from rnnlm.config import Config
    from rnnlm.decoding.histories import History, WordScorer
    from rnnlm.decoding.lattices.rescoring import RescoredLattice
    from rnnlm.decoding.lattices.search import Search
    from rnnlm.decoding.prediction import State
    from rnnlm.decoding.scoring import Score, Surprisal
    from rnnlm.evaluation.cache import Cache
    from rnnlm.evaluation.dynamic import Dynamic
    from rnnlm.evaluation.perplexity import Evaluation
    from rnnlm.formats.arpa import ArpaModel
    from rnnlm.formats.lattices.files import read_lattices
    from rnnlm.formats.lattices.lattice import Lattice
    from rnnlm.precision import Precision
    from rnnlm.training.schedule import EpochResult

__version__ = "0.6.0"
__all__ = [
    "ArpaModel",
    "Cache",
    "Config",
    "Dynamic",
    "Ensemble",
    "EpochResult",
    "Evaluation",
    "History",
    "InputError",
    "Lattice",
    "Model",
    "RescoredLattice",
    "RnnlmError",
    "Score",
    "Search",
    "State",
    "Stopped",
    "Surprisal",
    "WordScorer",
    "load",
    "read_lattices",
    "train",
]

_MODULE_OF = {
    "ArpaModel": "formats.arpa",
    "Cache": "evaluation.cache",
    "Config": "config",
    "EpochResult": "training.schedule",
    "Dynamic": "evaluation.dynamic",
    "Evaluation": "evaluation.perplexity",
    "Ensemble": "api",
    "History": "decoding.histories",
    "WordScorer": "decoding.histories",
    "Lattice": "formats.lattices.lattice",
    "RescoredLattice": "decoding.lattices.rescoring",
    "Search": "decoding.lattices.search",
    "read_lattices": "formats.lattices.files",
    "Model": "api",
    "Surprisal": "decoding.scoring",
    "Score": "decoding.scoring",
    "State": "decoding.prediction",
}


@overload
def load(
    path: str | Path, *, device: str = ..., precision: Precision = ..., threads: int | None = ...
) -> Model: ...


@overload
def load(
    path: Sequence[str | Path],
    *,
    weights: Sequence[float] | None = ...,
    device: str = ...,
    precision: Precision = ...,
    threads: int | None = ...,
) -> Ensemble: ...


def load(
    path: str | Path | Sequence[str | Path],
    *,
    weights: Sequence[float] | None = None,
    device: str = "auto",
    precision: Precision = "float32",
    threads: int | None = None,
) -> Ensemble:
    """Load a model file, or the best model of a run directory. Several are mixed, evenly or by `weights`."""
    from os import PathLike
    from pathlib import Path

    from rnnlm.api import Ensemble, Model
    from rnnlm.backend import open_backend
    from rnnlm.model.file import SavedModel

    paths = [path] if isinstance(path, str | PathLike) else path
    if not paths:
        raise InputError("there is no model to load")
    models = [SavedModel.read(Path(path).expanduser()) for path in paths]
    backend = open_backend(device, precision, threads)
    return (
        Model(models[0], backend) if len(models) == 1 and not weights else Ensemble(models, backend, weights)
    )


def train(
    config: str | Path | Config,
    overrides: Sequence[str] = (),
    *,
    profile: bool = False,
    on_epoch: Callable[[EpochResult], None] | None = None,
) -> list[EpochResult]:
    """Train, or continue, the run of a config file or recipe. `overrides` are as for `--set`."""
    from rnnlm import trainer
    from rnnlm.config import Config
    from rnnlm.config.parse import load_config

    if not isinstance(config, Config):
        config = load_config(config, overrides)
    elif overrides:
        raise InputError("overrides apply to a config file or a recipe, not to a Config")
    return trainer.train(config, profile=profile, on_epoch=on_epoch)


if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> type:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'rnnlm' has no attribute {name!r}")
        return getattr(importlib.import_module(f"rnnlm.{_MODULE_OF[name]}"), name)
