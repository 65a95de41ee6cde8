"""The files that a config's [data] names."""

import functools
import glob
import os
import re
from pathlib import Path

from rnnlm.config.schema import Config, DataConfig
from rnnlm.errors import InputError
from rnnlm.files import CHECKPOINT, LOCK, METRICS, RUN_CONFIG, TEST_RESULT, VOCABULARY

_OTHER_KEYS = ("valid", "test", "vocab", "class_file")
_SIGNS_OF_A_RUN = [(RUN_CONFIG, name) for name in (LOCK, CHECKPOINT, METRICS)]
_RUN_FILES = (VOCABULARY, METRICS, TEST_RESULT, "*.safetensors", "*.log")


def data_path(config: Config, name: str) -> Path:
    return Path(config.data.dir, name)


def training_files(config: Config) -> list[Path]:
    return [file for entry in training_entries(config.data, config.out) for file in entry]


def training_entries(data: DataConfig, out: str | Path, leave_out: bool = True) -> list[list[Path]]:
    """The files of each entry of data.train. A glob gives, sorted, those that are for training."""
    entries = []
    for name in [data.train] if isinstance(data.train, str) else data.train:
        # A name that exists is meant as it stands, whatever characters it holds.
        if os.path.exists(Path(data.dir, name)):  # noqa: PTH110
            entries.append([Path(data.dir, name)])
            continue
        matches = sorted(glob.glob(name, root_dir=data.dir, recursive=True))  # noqa: PTH207
        paths = [path for match in matches if not (path := Path(data.dir, match)).is_dir()]
        if not paths:
            raise _missing_data(data, "data.train", name)
        entries.append(_for_training(paths, data, Path(out)) if leave_out else paths)
        if not entries[-1]:
            raise InputError(
                f"data.train: {name} matches only files that are not for training, such as {paths[0]}"
            )
    return entries


def _for_training(paths: list[Path], data: DataConfig, out: Path) -> list[Path]:
    """Leave out the config's other files under any name, configs, and what runs have written."""
    others = {_identity(Path(data.dir, name)) for key in _OTHER_KEYS if (name := getattr(data, key))}
    own_directory, data_directory = out.resolve(), Path(data.dir).resolve()

    @functools.cache
    def is_run(directory: Path) -> bool:
        return directory == own_directory or any(
            all(os.path.exists(directory / name) for name in names)  # noqa: PTH110
            for names in _SIGNS_OF_A_RUN
        )

    def is_of_a_run(path: Path) -> bool:
        # Text may sit beside a model, so in the data's own directory only a run's own names count.
        if data_directory.is_relative_to(path.parent):
            return is_run(path.parent) and any(map(path.match, _RUN_FILES))
        return any(is_run(parent) and not data_directory.is_relative_to(parent) for parent in path.parents)

    return [
        path
        for path in paths
        if not (_identity(path) in others or path.suffix == ".toml" or is_of_a_run(path.resolve()))
    ]


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return path
    return status.st_dev, status.st_ino


def require_data(config: Config) -> None:
    """Fail now, rather than after hours of training, if a file of the run is missing."""
    for path in training_files(config):
        if not path.is_file():
            raise InputError(f"data.train: {path} must be a file, not a directory or a pipe")
    for key in _OTHER_KEYS:
        name = getattr(config.data, key)
        if name is not None and not data_path(config, name).exists():
            raise _missing_data(config.data, f"data.{key}", name)
        if name is not None and data_path(config, name).is_dir():
            raise InputError(f"data.{key}: {data_path(config, name)} is a directory")


def _missing_data(data: DataConfig, key: str, name: str) -> InputError:
    path = Path(data.dir, name)
    message = f"{key}: there is no file {path}"
    if re.fullmatch(r"ptb\.(train|valid|test)\.txt", path.name):
        where = "" if path.parent == Path("data/ptb").resolve() else f" {path.parent}"
        message += f"; `rnnlm data ptb{where}` gets the Penn Treebank"
    return InputError(message)
