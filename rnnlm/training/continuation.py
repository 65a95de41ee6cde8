"""What may change between the start of a run and its continuation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from rnnlm.config.parse import config_values
from rnnlm.config.schema import Config
from rnnlm.errors import InputError
from rnnlm.training.checkpoint import Checkpoint, Digests

# Files are compared by content, so they may move.
FREE_KEYS = frozenset(
    ["device", "precision", "threads", "out"]
    + [f"data.{key}" for key in ("dir", "train", "valid", "test", "vocab", "class_file")]
    + [
        f"train.{key}"
        for key in ("epochs", "keep_epochs", "log_words", "checkpoint_seconds", "max_seconds", "workers")
    ]
)


def require_same_settings(config: Config, checkpoint: Checkpoint) -> None:
    before, now = config_values(checkpoint.config), config_values(config)
    for key in now:
        if key not in FREE_KEYS and now[key] != before[key]:
            values = f" from {_shown(before[key])} to {_shown(now[key])}"
            raise _refusal(config, f"{key} has changed{'' if key == 'model.layers' else values}")
    epochs, former_epochs = config.train.epochs, checkpoint.config.train.epochs
    if epochs != former_epochs and config.train.schedule == "linear":
        raise _refusal(config, f"its linear schedule was laid out for train.epochs = {former_epochs}")
    begun = len(checkpoint.progress.history) + (checkpoint.progress.tokens > 0)
    if epochs < begun:
        raise _refusal(config, f"train.epochs is {epochs}, and it has reached epoch {begun}")


def require_same_files(
    config: Config, checkpoint: Checkpoint, files: Mapping[str, Sequence[Path]], digests: Digests
) -> None:
    for key, paths in files.items():
        before = checkpoint.digests.get(key, [])
        if len(paths) != len(before):
            raise _refusal(config, f"the number of files in {key} was {len(before)}, and is now {len(paths)}")
        for path, digest, former_digest in zip(paths, digests[key], before, strict=True):
            if digest != former_digest:
                raise _refusal(config, f"{path} ({key}) differs from the file that it started with")


def _shown(value: object) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()


def _refusal(config: Config, reason: str) -> InputError:
    return InputError(
        f"cannot continue the run in {config.out}: {reason}. Undo that, or set out to a new directory"
    )
