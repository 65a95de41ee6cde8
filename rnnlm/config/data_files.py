"""The files that a config's [data] names."""

import glob
import os
import re
from pathlib import Path

from rnnlm.config.schema import Config
from rnnlm.errors import InputError


def data_path(config: Config, name: str) -> Path:
    return Path(config.data.dir, name)


def training_files(config: Config) -> list[Path]:
    """The files of data.train in the order given, with each glob's matches sorted."""
    train = config.data.train
    files = []
    for name in [train] if isinstance(train, str) else train:
        # A name that exists is meant as it stands, whatever characters it holds.
        exists = os.path.exists(data_path(config, name))  # noqa: PTH110
        matches = [name] if exists else sorted(glob.glob(name, root_dir=config.data.dir, recursive=True))  # noqa: PTH207
        paths = [data_path(config, match) for match in matches]
        paths = [path for path in paths if exists or not path.is_dir()]
        if not paths:
            raise _missing_data(config, "data.train", name)
        files += paths
    return files


def require_data(config: Config) -> None:
    """Fail now, rather than after hours of training, if a file of the run is missing."""
    for path in training_files(config):
        if not path.is_file():
            raise InputError(f"data.train: {path} must be a file, not a directory or a pipe")
    for key in ("valid", "test", "vocab", "class_file"):
        name = getattr(config.data, key)
        if name is not None and not data_path(config, name).exists():
            raise _missing_data(config, f"data.{key}", name)
        if name is not None and data_path(config, name).is_dir():
            raise InputError(f"data.{key}: {data_path(config, name)} is a directory")


def _missing_data(config: Config, key: str, name: str) -> InputError:
    path = data_path(config, name)
    message = f"{key}: there is no file {path}"
    if re.fullmatch(r"ptb\.(train|valid|test)\.txt", path.name):
        where = "" if path.parent == Path("data/ptb").resolve() else f" {path.parent}"
        message += f"; `rnnlm data ptb{where}` gets the Penn Treebank"
    return InputError(message)
