"""What a lattice is, in whichever format it came."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from rnnlm.errors import InputError
from rnnlm.formats.weights import LatticeWeights

ARC = np.dtype([("source", "i8"), ("target", "i8"), ("word", "i8"), ("graph", "f8"), ("acoustic", "f8")])
END = -1  # the target of an arc that stands for a final weight
EPSILON = 0  # the word of an arc that has none
NOT_WORDS = frozenset(("<eps>", "#0", "!NULL", "!ENTER", "!EXIT", "!SENT_START", "!SENT_END", "<s>", "</s>"))


class Expansion(NamedTuple):
    """A lattice with its states split by history, as arcs. The start is state 0, and every arc leads up."""

    sources: np.ndarray
    targets: np.ndarray  # or END
    origins: np.ndarray  # the arc of the lattice that each is a copy of
    graph: np.ndarray  # its new graph cost


@dataclass(frozen=True, eq=False)
class Lattice(abc.ABC):
    """Costs are minus natural logs, unscaled. States may have any numbers, in any order."""

    format: ClassVar[str]
    file: str
    utterance: str
    start: int
    arcs: np.ndarray  # of ARC
    words: Mapping[int, str]

    def __post_init__(self) -> None:
        if not (np.minimum(self.arcs["graph"], self.arcs["acoustic"]) > -np.inf).all():
            raise self.fault("a score is not a number, or is infinitely good")
        for word in np.unique(self.arcs["word"]).tolist():
            if word != EPSILON and word not in self.words:
                raise self.fault(f"the word id {word} is not in the table of words")

    def fault(self, message: str) -> InputError:
        return InputError(f"{self.file}, utterance {self.utterance}: {message}")

    @property
    def has_lm_scores(self) -> bool:
        return bool(self.arcs["graph"][np.isfinite(self.arcs["graph"])].any())

    @property
    def stated_weights(self) -> tuple[float | None, float | None]:
        """The first pass's acoustic scale and word penalty, where the file gives them."""
        return None, None

    @abc.abstractmethod
    def encode(self, expansion: Expansion, weights: LatticeWeights) -> bytes:
        """The expansion as a file, or as an entry of an archive, in this lattice's format."""
