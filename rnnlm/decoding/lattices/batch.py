"""Several lattices as one graph, which a search goes through at once."""

from collections.abc import Collection, Sequence

import numpy as np

from rnnlm.corpus.markers import BOS, EOS, Markers
from rnnlm.corpus.text import split_fields
from rnnlm.decoding.lattices.dag import Dag
from rnnlm.formats.lattices.lattice import END, EPSILON, NOT_WORDS, Lattice

NO_WORD, SENTENCE_END = 0, 1


class LatticeBatch:
    """Each lattice gets one end node, which its final weights enter as arcs with the word </s>."""

    def __init__(self, lattices: Sequence[Lattice], markers: Markers, ignored: Collection[str]) -> None:
        self.lattices = lattices
        numbers = {"": NO_WORD, EOS: SENTENCE_END}

        def number(label: str) -> int:
            word = " ".join(split_fields(label))
            silent = (
                not word or word in NOT_WORDS or word in ignored or markers.meanings.get(word) in (BOS, EOS)
            )
            return NO_WORD if silent else numbers.setdefault(word, len(numbers))

        nodes, words, sizes = [], [], [0]
        for lattice in lattices:
            arcs = lattice.arcs
            given = np.concatenate([[lattice.start if len(arcs) else 0, END], arcs["source"], arcs["target"]])
            states, own = np.unique(given, return_inverse=True)
            nodes.append(own + sum(sizes))
            sizes.append(len(states))
            ids, places = np.unique(arcs["word"], return_inverse=True)
            known = [NO_WORD if id_ == EPSILON else number(lattice.words[id_]) for id_ in ids.tolist()]
            words.append(np.where(arcs["target"] == END, SENTENCE_END, np.array(known, np.int64)[places]))

        self.spellings = np.array([*numbers], object)  # by a word's number
        self.words = np.concatenate(words)
        self.graph, self.acoustic = (
            np.concatenate([lattice.arcs[name] for lattice in lattices]) for name in ("graph", "acoustic")
        )
        self.starts, self.ends = np.array([own[:2] for own in nodes]).T
        sources, targets = np.hstack([own[2:].reshape(2, -1) for own in nodes])
        self.dag = Dag(sources, targets, sum(sizes))
        self.lattice_of_node = np.arange(len(lattices)).repeat(sizes[1:])
        self.lattice_of_arc = self.lattice_of_node[self.dag.sources]
        self.first_arcs = np.cumsum([0, *map(len, words)])
        if (cyclic := self.dag.levels < 0).any():
            raise lattices[self.lattice_of_node[cyclic.argmax()]].fault("the lattice has a cycle")

    def first_pass_costs(self, scales: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """Each arc's cost before rescoring, given each lattice's acoustic scale and word penalty."""
        passable = np.isfinite(self.graph) & np.isfinite(self.acoustic)
        acoustic = scales[self.lattice_of_arc] * np.where(passable, self.acoustic, 0)
        penalty = penalties[self.lattice_of_arc] * (self.words > SENTENCE_END)
        return np.where(passable, acoustic + self.graph + penalty, np.inf)

    def path_words(self, arcs: Sequence[int] | np.ndarray) -> list[str]:
        words = self.words[arcs]
        return self.spellings[words[words > SENTENCE_END]].tolist()
