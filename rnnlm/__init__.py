"""Recurrent language models: train them, and put them to work.

Whatever needs NumPy is imported on first use, so that `rnnlm --help` is instant.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from rnnlm.errors import InputError, RnnlmError, Stopped

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from pathlib import Path

    from rnnlm.api import Model
    from rnnlm.config import Config
    from rnnlm.decoding.prediction import State
    from rnnlm.decoding.scoring import Score
    from rnnlm.evaluation.dynamic import Dynamic
    from rnnlm.evaluation.text import Evaluation
    from rnnlm.formats.arpa import ArpaModel
    from rnnlm.precision import Precision
    from rnnlm.training.progress import EpochResult

__version__ = "0.2.0"
__all__ = [
    "ArpaModel",
    "Config",
    "Dynamic",
    "EpochResult",
    "Evaluation",
    "InputError",
    "Model",
    "RnnlmError",
    "Score",
    "State",
    "Stopped",
    "load",
    "train",
]

_MODULE_OF = {
    "ArpaModel": "formats.arpa",
    "Config": "config",
    "EpochResult": "training.progress",
    "Dynamic": "evaluation.dynamic",
    "Evaluation": "evaluation.text",
    "Model": "api",
    "Score": "decoding.scoring",
    "State": "decoding.prediction",
}


def load(
    path: str | Path, *, device: str = "auto", precision: Precision = "float32", threads: int | None = None
) -> Model:
    """Load a model file, or the best model of a run directory."""
    from pathlib import Path

    from rnnlm.api import Model
    from rnnlm.backend import open_backend
    from rnnlm.model.file import SavedModel

    return Model(SavedModel.read(Path(path).expanduser()), open_backend(device, precision, threads))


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
