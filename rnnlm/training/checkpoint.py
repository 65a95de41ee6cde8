"""The checkpoint file: all that a run needs to go on exactly as if it had not stopped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rnnlm.config.keys import FIXED_DEFAULTS, flatten, nest, same_value
from rnnlm.config.record import Digests, Record
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.model.file import Header, read_tensors, write_tensors
from rnnlm.training.schedule import Progress

Arrays = dict[str, np.ndarray]


class _CheckpointHeader(Header, kw_only=True):
    config: dict[str, Any]
    defaulted: list[str] = msgspec.field(default_factory=list)
    digests: Digests
    progress: Progress


@dataclass(frozen=True)
class Checkpoint:
    record: Record
    progress: Progress
    vocabulary: Vocabulary
    arrays: Arrays

    def save(self, path: Path) -> None:
        header = _CheckpointHeader(
            kind="checkpoint",
            config=nest(self.record.values),
            defaulted=sorted(self.record.defaulted),
            digests=self.record.digests,
            progress=self.progress,
        )
        write_tensors(path, header, self.vocabulary, self.arrays)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        header, vocabulary, arrays = read_tensors(path, "checkpoint", _CheckpointHeader)
        if header.version == 1:
            _upgrade_version_1(header, arrays)
        record = Record.from_stored(flatten(header.config), header.defaulted, header.digests)
        return cls(record, header.progress, vocabulary, arrays)

    def model_tensors(self) -> Arrays:
        """The average of the weights, once there is one."""
        prefix = "average/" if self.arrays["steps"][1] else "weights/"
        return {name.removeprefix(prefix): x for name, x in self.arrays.items() if name.startswith(prefix)}


def _upgrade_version_1(header: _CheckpointHeader, arrays: Arrays) -> None:
    """Its defaults were the fixed ones, and a model's whole graph could be inherited."""
    values = flatten(header.config)
    header.defaulted = [
        key for key in values.keys() & FIXED_DEFAULTS if same_value(values[key], FIXED_DEFAULTS[key])
    ]
    if values.get("train.init_from"):
        header.defaulted.append("model.layers")
    steps, averaged_steps, tokens, epoch_steps = arrays.pop("counts")
    arrays["steps"], arrays["loss_counts"] = (
        np.array([steps, averaged_steps]),
        np.array([tokens, 0, epoch_steps]),
    )
    arrays["correction"] = np.zeros_like(arrays["logprob"])
