"""The network's log probabilities for many sentences, with each shared prefix computed once.

A sentence is given as the bytes of its int32 ids, </s> last, which sort and hash quickly.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from rnnlm.decoding.pool import LARGE_BATCHES, SPARE, STEPS, StatePool

SENTENCES_AT_ONCE = 2048
# States wait until there are this many, so that the output layer gets full batches.
STATES_AT_ONCE = 1024
# With fewer rows than this, a product waits on the weights' trip from memory, not on arithmetic.
BUSY_ROWS = 128

ROOT = 0


class Trie:
    """A node for each distinct prefix, numbered by depth. So a later node never has an earlier parent."""

    def __init__(self, sentences: Sequence[bytes]) -> None:
        """The sentences are sorted, so those that share a prefix are neighbours."""
        tokens = np.frombuffer(b"".join(sentences), np.int32)
        lengths = np.fromiter(map(len, sentences), np.int64) // tokens.itemsize
        self.starts = lengths.cumsum() - lengths
        depths = np.arange(len(tokens)) - self.starts.repeat(lengths)
        is_new = depths >= _shared_lengths(tokens, depths, lengths).repeat(lengths)

        # Among the tokens of one depth, each starts a node or belongs to the one before it.
        by_depth = depths.argsort(kind="stable")
        self.node_of_token = np.empty_like(by_depth)
        self.node_of_token[by_depth] = is_new[by_depth].cumsum()
        firsts = by_depth[is_new[by_depth]]
        self.units = np.append(0, tokens[firsts])
        self.parents = np.append(ROOT, np.where(depths[firsts] > 0, self.node_of_token[firsts - 1], ROOT))
        self.depths = np.append(-1, depths[firsts])

    def windows(self) -> Iterator[np.ndarray]:
        """The nodes that have children, as matrices [steps, branches] in which each is below its parent.

        A wide level goes alone. Narrow ones go together up to the next fork, with ROOT as padding.
        """
        inner = self.parents[1:][np.diff(self.parents) > 0]
        parents, depths = self.parents[inner], self.depths[inner]
        level_starts = depths.searchsorted(np.arange(self.depths[-1] + 1))
        fork_depths = np.append(depths[1:][parents[1:] == parents[:-1]], self.depths[-1])
        child = np.full(len(self.parents), ROOT)
        child[parents] = inner
        child[ROOT] = ROOT

        depth = 0
        while depth < self.depths[-1]:
            window = [inner[level_starts[depth] : level_starts[depth + 1]]]
            next_fork = fork_depths[fork_depths.searchsorted(depth, "right")]
            room = min(next_fork - depth, max(1, BUSY_ROWS // len(window[0])))
            for _ in range(1, max(steps for steps in STEPS if steps <= room)):
                window.append(child[window[-1]])
            yield np.array(window)
            depth += len(window)


def sentence_logprobs(pool: StatePool, start: int, sentences: Sequence[bytes]) -> dict[bytes, np.ndarray]:
    """ln P of each token of some distinct sentences, each from the state in the slot `start`."""
    ordered = sorted(sentences)
    scores: list[np.ndarray] = []
    for first in range(0, len(ordered), SENTENCES_AT_ONCE):
        trie = Trie(ordered[first : first + SENTENCES_AT_ONCE])
        logprobs = _walk(pool, start, trie)[trie.node_of_token]
        scores += [logprobs[first:end] for first, end in pairwise([*trie.starts.tolist(), None])]
    return dict(zip(ordered, scores, strict=True))


def _walk(pool: StatePool, start: int, trie: Trie) -> np.ndarray:
    """ln P of each node's unit after its parent."""
    logprobs = np.zeros(len(trie.units))
    slots = np.full(len(trie.units), SPARE)
    slots[ROOT] = start
    scored = freed = ROOT + 1  # the nodes before these have their scores, and have given up their slots

    def score_children_up_to(last_parent: int) -> int:
        nodes = slice(scored, int(trie.parents.searchsorted(last_parent, "right")))
        logprobs[nodes] = pool.logprobs(slots[trie.parents[nodes]], trie.units[nodes])
        return nodes.stop

    def free_before(end: int) -> int:
        held = slots[freed:end]
        pool.free(held[held != SPARE].tolist())
        return end

    waiting = 0
    try:
        for window in trie.windows():
            real = window != ROOT
            into = np.full(window.shape, SPARE)
            into[real] = slots[window[real]] = pool.allocate(int(real.sum()))
            pool.advance(slots[trie.parents[window[0]]], trie.units[window], into)
            waiting += window.size
            if waiting >= (LARGE_BATCHES[-1] if pool.output.prefers_large_batches else STATES_AT_ONCE):
                scored, waiting = score_children_up_to(window.max()), 0
                freed = free_before(window[0, 0])
        score_children_up_to(len(slots))
    finally:
        free_before(len(slots))
    return logprobs


def stream_logprobs(pool: StatePool, start: int, tokens: np.ndarray) -> tuple[np.ndarray, int]:
    """ln P of each of some tokens in a row, and a new slot with the state after them."""
    logprobs, before = [], start
    for first in range(0, len(tokens), STATES_AT_ONCE):
        chunk = tokens[first : first + STATES_AT_ONCE]
        *inside, last = pool.advance([before], chunk[:, None])[:, 0].tolist()
        logprobs.append(pool.logprobs(np.array([before, *inside]), chunk))
        pool.free(inside if before == start else [before, *inside])
        before = last
    return np.concatenate(logprobs), before


def _shared_lengths(tokens: np.ndarray, depths: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many first tokens each sentence has in common with the one before."""
    length_before = np.append(0, lengths[:-1]).repeat(lengths)
    same = (depths < length_before) & (tokens == tokens[np.arange(len(tokens)) - length_before])
    return np.minimum.reduceat(np.where(same, len(tokens), depths), np.flatnonzero(depths == 0))
