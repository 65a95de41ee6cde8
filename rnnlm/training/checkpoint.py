"""The checkpoint file: all that a run needs to go on exactly as if it had not stopped."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from rnnlm.config.schema import Config
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError
from rnnlm.model.file import Header, read_tensors, write_tensors
from rnnlm.training.learner import Learner
from rnnlm.training.progress import Progress
from rnnlm.training.workers import Workers

# By config key, the SHA-256 of each of its files.
Digests = dict[str, list[str]]
Arrays = dict[str, np.ndarray]


class _CheckpointHeader(Header, kw_only=True):
    config: Config
    digests: Digests
    progress: Progress
    vocabulary: msgspec.Raw


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    digests: Digests
    progress: Progress
    vocabulary: Vocabulary
    arrays: Arrays

    def save(self, path: Path) -> None:
        header = _CheckpointHeader(
            kind="checkpoint",
            config=self.config,
            digests=self.digests,
            progress=self.progress,
            vocabulary=msgspec.Raw(self.vocabulary.to_json()),
        )
        write_tensors(path, header, self.arrays)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        header, arrays = read_tensors(path, "checkpoint", _CheckpointHeader)
        try:
            vocabulary = Vocabulary.from_json(bytes(header.vocabulary))
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from error
        return cls(header.config, header.digests, header.progress, vocabulary, arrays)

    def model_tensors(self, averaged: bool) -> Arrays:
        prefix = "average/" if averaged else "weights/"
        return {name.removeprefix(prefix): x for name, x in self.arrays.items() if name.startswith(prefix)}


def gather_arrays(learner: Learner, workers: Workers) -> Arrays:
    """The learner's snapshot, with all the workers' sequences, and a column of "logprob" for each worker."""
    arrays = learner.snapshot()
    parts = workers.gather({name: x for name, x in arrays.items() if name == "logprob" or _is_state(name)})
    return arrays | {
        name: np.concatenate([part[name] for part in parts], axis=0 if _is_state(name) else 1)
        for name in parts[0]
    }


def restore_arrays(learner: Learner, workers: Workers, arrays: Arrays) -> None:
    """The number of workers may differ from the one that saved."""
    shape = learner.network.context.shape
    sequences = slice(shape.first_sequence, shape.first_sequence + shape.sequences)
    own = {name: x[sequences] for name, x in arrays.items() if _is_state(name)}
    own["logprob"] = arrays["logprob"][:, workers.rank :: workers.size].sum(axis=1, keepdims=True)
    learner.restore(arrays | own)


def _is_state(name: str) -> bool:
    return name.startswith("state/")
