"""The network's log probabilities for many sentences, with each shared prefix computed once.

Sorted sentences are a trie: each branches off its predecessor where they first differ, and owns its tokens
from there on. The trie is walked by depth. Each sentence's state waits in its slot of a pool.

At a fork the inputs are still equal, and only the targets differ. Under a plain softmax, two logits then give
the second target's probability from the first's, which spares each branch its first step.
"""

import functools
from collections.abc import Sequence

import numpy as np

from rnnlm.backend.program import Array
from rnnlm.model.file import SavedModel
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network
from rnnlm.model.parameters import Weights

SLOTS = 4096
# Each shape of window keeps its own buffers, so there are only a few.
SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256)
STEPS = (1, 4, 16, 64)
# Windows with fewer rows than this wait on the weights' trip from memory, not on arithmetic.
BUSY_ROWS = 64


class _Window:
    """A network whose sequences take their states from the pool and put them back."""

    def __init__(
        self, graph: Graph, weights: Weights, shape: Shape, pool: dict[str, Array], precompute_inputs: bool
    ) -> None:
        backend, slots = weights.backend, ((shape.sequences, 1), np.uint32)
        self.network = Network(
            graph,
            weights,
            Phase.TEST,
            shape,
            extra_fields={"from": slots, "to": slots},
            precompute_inputs=precompute_inputs,
        )
        states, fed = self.network.context.state, self.network.feed.device
        with backend.record() as self._advance:
            self.network.forward()
            for name, state in states.items():
                if name not in pool:
                    pool[name] = backend.zeros(SLOTS + 1, state.shape[1])
                backend.scatter(pool[name], fed["to"], state)
        with backend.record() as self._fetch:
            for name, state in states.items():
                backend.gather(state, pool[name], fed["from"])

    def run(
        self, inputs: np.ndarray, targets: np.ndarray, sources: np.ndarray, slots: np.ndarray, fresh: bool
    ) -> np.ndarray:
        """Ids are [T, B], where B may be short of the window's sequences. The others use the spare slot."""
        network, used = self.network, len(slots)
        network.batch.inputs[:, :used], network.batch.targets[:, :used] = inputs, targets
        network.batch.keep.fill(1)
        network.batch.keep[0, 0 if fresh else used :] = 0
        for name, chosen in (("from", sources), ("to", slots)):
            network.feed.host[name][:used, 0], network.feed.host[name][used:] = chosen, SLOTS
        network.feed.send()
        self._fetch.run()
        self._advance.run()
        return network.context.backend.download(network.context.logprob).reshape(len(inputs), -1)[:, :used]

    def last_hidden(self) -> np.ndarray:
        """What the output layer read at the last step, [sequences, size]."""
        context, (name,) = self.network.context, self.network.graph.output.config.inputs
        return context.backend.download(context.values[name][-context.shape.sequences :])


class TrieScorer:
    def __init__(self, saved: SavedModel, weights: Weights) -> None:
        graph = saved.graph
        self._logit_tensors = [saved.tensors[name] for name in graph.output.logit_tensors or ()]
        # In 16 bits the host's logits would not round as the device's do.
        self._spares_forks = weights.backend.precision == "float32" and bool(self._logit_tensors)
        pool: dict[str, Array] = {}
        self._window = functools.cache(
            lambda shape: _Window(graph, weights, shape, pool, graph.repays_precomputing(self._tokens_seen))
        )
        self._graph, self._tokens_seen = graph, 0
        # Under a large vocabulary, fewer rows keep the windows' logits small.
        self._most_rows = max(BUSY_ROWS, weights.backend.logits_per_chunk // 2 // graph.output.size)

    def logprobs(self, sentences: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        """ln P of each token of some distinct sentences, each given as its int32 ids, </s> last."""
        was_precomputing = self._graph.repays_precomputing(self._tokens_seen)
        self._tokens_seen += sum(map(len, sentences)) // 4
        if self._graph.repays_precomputing(self._tokens_seen) and not was_precomputing:
            self._window.cache_clear()
        ordered = sorted(sentences)
        scores: list[np.ndarray] = []
        for first in range(0, len(ordered), SLOTS):
            scores += self._walk(ordered[first : first + SLOTS])
        return dict(zip(ordered, scores, strict=True))

    def _walk(self, sentences: list[bytes]) -> list[np.ndarray]:
        targets = np.frombuffer(b"".join(sentences), np.int32)
        # Each sentence's last token, </s>, is the next one's first input.
        inputs = np.roll(targets, 1)
        lengths = np.fromiter(map(len, sentences), np.int64) // targets.itemsize
        offsets = lengths.cumsum() - lengths
        shared = _shared_lengths(targets, offsets, lengths)
        spared = (shared < np.append(0, lengths[:-1])) & self._spares_forks
        starts = shared + spared
        branch_depths = np.unique(np.append(starts, lengths.max()))
        logprobs = np.empty(len(targets), np.float32)

        depth, earlier = 0, np.zeros(1, np.int64)
        while depth < branch_depths[-1]:
            active = np.flatnonzero((starts <= depth) & (depth < lengths))
            # A new branch takes over from the last sentence before it that was already on its way.
            sources = earlier[earlier.searchsorted(active, side="right") - 1]
            steps = _steps(len(active), branch_depths[branch_depths > depth][0] - depth)
            most_sequences = max(sequences for sequences in SEQUENCES if sequences * steps <= self._most_rows)
            forks = np.flatnonzero(spared & (starts == depth + steps))
            fork_sequences = active.searchsorted(forks) - 1
            # Last first, so that a branch reads a state before its owner moves it on.
            for first in reversed(range(0, len(active), most_sequences)):
                slots, parents = (
                    active[first : first + most_sequences],
                    sources[first : first + most_sequences],
                )
                depths = depth + np.arange(steps)[:, None]
                inside = depths < lengths[slots]
                positions = np.where(inside, offsets[slots] + depths, 0)
                window = self._window(
                    Shape(steps, next(sequences for sequences in SEQUENCES if sequences >= len(slots)))
                )
                scores = window.run(inputs[positions], targets[positions], parents, slots, fresh=depth == 0)
                logprobs[positions[inside]] = scores[inside]
                if (here := (first <= fork_sequences) & (fork_sequences < first + most_sequences)).any():
                    sequences = fork_sequences[here] - first
                    own, known = offsets[forks[here]] + depths[-1], positions[-1, sequences]
                    gain = self._logit_gain(window.last_hidden()[sequences], targets[own], targets[known])
                    logprobs[own] = logprobs[known] + gain
            depth, earlier = depth + steps, active

        results = np.split(logprobs, offsets[1:])
        for before, own, length in zip(results, results[1:], shared[1:].tolist(), strict=False):
            own[:length] = before[:length]
        return results

    def _logit_gain(self, hidden: np.ndarray, words: np.ndarray, others: np.ndarray) -> np.ndarray:
        weight, bias = self._logit_tensors
        with np.errstate(all="ignore"):
            products = np.vecdot(hidden, weight[words] - weight[others])
        return products + bias[words] - bias[others]


def _shared_lengths(tokens: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many first tokens each sentence has in common with the one before."""
    positions = np.arange(len(tokens))
    depths = positions - offsets.repeat(lengths)
    length_before = np.append(0, lengths[:-1]).repeat(lengths)
    same = (depths < length_before) & (tokens == tokens[positions - length_before])
    return np.minimum.reduceat(np.where(same, len(tokens), depths), offsets)


def _steps(sequences: int, room: int) -> int:
    """Enough steps to keep the cores busy, within the `room` before the next branch."""
    return max(
        steps for steps in STEPS if steps <= room and (steps == 1 or steps * sequences <= 2 * BUSY_ROWS)
    )
