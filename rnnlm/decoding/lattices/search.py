"""The search that gives a lattice's words their histories: push-forward, with a look-ahead.

Tokens move through a batch of lattices level by level. A token is a path from the start, with its cost and
its history. At a node, tokens whose last words agree are merged into a *state*, which keeps the best one's
history. Each state sends a token down each arc, and the words of a whole level are scored as one batch.

A token's *outlook* is its cost so far plus the first pass's best cost from its node to the end. That makes
tokens at different nodes comparable, and all pruning goes by it.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from rnnlm import defaults
from rnnlm.corpus.hashing import mix_bits
from rnnlm.corpus.markers import UNK
from rnnlm.decoding.histories import History, WordScorer
from rnnlm.decoding.lattices.batch import NO_WORD, SENTENCE_END, LatticeBatch
from rnnlm.errors import InputError
from rnnlm.formats.arpa import ArpaModel
from rnnlm.formats.lattices.lattice import Lattice
from rnnlm.formats.weights import LatticeWeights

# The look-ahead errs by the new model's cost, so the default beam grows with that cost's weight.
LEAST_BEAM, BEAM_A_WEIGHT = 6.0, 12.0
ARCS_A_STATE = 16  # on average, at most, in one level of a lattice
MOST_EXACT_TOKENS = 2**19


@dataclass(frozen=True, kw_only=True)
class Search:
    """The options of `rnnlm lattice`. A weight or a beam of None is chosen for each lattice."""

    acoustic_scale: float | None = None
    lm_weight: float | None = None
    word_penalty: float | None = None
    old_lm: ArpaModel | None = None
    beam: float | None = None
    max_states: int = defaults.LATTICE_STATES
    order: int = defaults.LATTICE_ORDER
    exact: bool = False
    ignore: Collection[str] = ()

    def __post_init__(self) -> None:
        for name in ("acoustic_scale", "lm_weight", "word_penalty"):
            if not abs(weight := getattr(self, name) or 0) <= 1e30:
                raise InputError(f"{name} must be a finite number, not {weight}")
        if not ((self.beam or 0) >= 0 and self.max_states >= 1 and self.order >= 1):
            raise InputError("a search needs a beam from 0 up, and max_states and an order from 1 up")
        if isinstance(self.ignore, str):
            raise TypeError("ignore takes a list of words, not one string")
        if not isinstance(self.old_lm, ArpaModel | None):
            raise TypeError("old_lm takes an ArpaModel, such as rnnlm.ArpaModel(path)")

    def weights(self, lattice: Lattice) -> LatticeWeights:
        scale, penalty = lattice.stated_weights
        usual_lm_weight = defaults.LATTICE_LM_WEIGHT if lattice.has_lm_scores else 1.0
        choices = (
            (self.acoustic_scale, scale, defaults.ACOUSTIC_SCALE),
            (self.lm_weight, usual_lm_weight),
            (self.word_penalty, penalty, 0.0),
        )
        return LatticeWeights(*(next(x for x in choice if x is not None) for choice in choices))


class Expanded(NamedTuple):
    """What a search leaves: arcs between states. State n is the start of lattice n, if that has a path."""

    sources: np.ndarray
    targets: np.ndarray
    origins: np.ndarray  # the batch's arc that each is a copy of
    changes: np.ndarray  # the new language model's cost less the old one's
    nodes: np.ndarray  # by state


@dataclass
class _Tokens:
    nodes: np.ndarray
    costs: np.ndarray
    histories: np.ndarray  # of History
    recent: np.ndarray  # [tokens, n]: the numbers of the last words, after SENTENCE_END for the start
    keys: np.ndarray  # equal for tokens that may be merged
    # The last arc, as in `Expanded`.
    sources: np.ndarray
    origins: np.ndarray
    changes: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "_Tokens":
        return _Tokens(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: "_Tokens") -> "_Tokens":
        return _Tokens(
            *(np.concatenate([getattr(x, field.name) for x in (self, other)]) for field in fields(self))
        )


class PushForward:
    def __init__(self, batch: LatticeBatch, search: Search, scorer: WordScorer) -> None:
        self._batch, self._dag, self._search, self._scorer = batch, batch.dag, search, scorer
        self.weights = [*map(search.weights, batch.lattices)]
        scales, lm_weights, penalties = np.array(
            [(x.acoustic_scale, x.lm_weight, x.word_penalty) for x in self.weights]
        ).T
        beam = np.maximum(BEAM_A_WEIGHT * lm_weights, LEAST_BEAM) if search.beam is None else search.beam
        self._beam: float | np.ndarray = math.inf if search.exact else beam
        self._max_states = math.inf if search.exact else search.max_states
        self.first_pass = batch.first_pass_costs(scales, penalties)
        self.lm_weights = lm_weights[batch.lattice_of_arc]
        self._guesses = self.first_pass + self.lm_weights * self._guess_changes()
        self._remaining = self._dag.costs_to_end(self._guesses, batch.ends)
        self._remembered = search.order - 1
        if search.old_lm is not None:
            # Merged tokens must agree on all that the old model saw, or its costs would not cancel.
            self._remembered = max(search.order, search.old_lm.order) - 1
            self._old_keys = self._look_up(search.old_lm)
        self._sent = 0
        self.last_history: History | None = None  # the winner's, of the last lattice to end

    def _look_up(self, old_lm: ArpaModel) -> np.ndarray:
        """The old model's key for each of the batch's words."""
        batch = self._batch
        keys, unknown = old_lm.keys([word.replace(" ", "_") for word in batch.spellings[1:]])
        if unknown.any() and old_lm.keys([UNK])[1].all():
            # Taking out a probability of nothing would make the word win every time.
            word = unknown.argmax() + 1
            raise batch.lattices[batch.lattice_of_arc[(batch.words == word).argmax()]].fault(
                f"{old_lm.path} has neither {batch.spellings[word]!r} nor {UNK}: "
                "is it the first pass's model? If that is not a word, --ignore it"
            )
        return np.append(np.uint64(0), keys)

    def _guess_changes(self) -> np.ndarray:
        """What the look-ahead expects rescoring to add to each arc, before it knows the history."""
        batch = self._batch
        unigram, unknown = self._scorer.unigram_costs(batch.spellings.tolist())
        has_lm = np.array([lattice.has_lm_scores for lattice in batch.lattices])[batch.lattice_of_arc]
        surplus = np.maximum(unigram[batch.words] - batch.graph, 0) * unknown[batch.words]
        return np.where(has_lm, surplus, unigram[batch.words])

    def run(self, start: History) -> Expanded:
        tokens, arcs, nodes = self._first_tokens(start), [], [self._batch.starts]
        states = len(self._batch.starts)
        tokens = self._send(tokens, np.arange(states), self._limits(tokens))
        while len(tokens.nodes):
            limits = self._limits(tokens)
            tokens = tokens[self._outlooks(tokens) <= limits[self._lattices(tokens)]]
            levels = self._dag.levels[tokens.nodes]
            due = levels == levels.min()
            arrived, places, winners = self._merge(tokens[due])
            arcs.append((arrived.sources, states + places, arrived.origins, arrived.changes))
            nodes.append(winners.nodes)
            for history in winners.histories[self._batch.words[winners.origins] == SENTENCE_END]:
                self.last_history = history
            tokens = tokens[~due] + self._send(winners, states + np.arange(len(winners.nodes)), limits)
            states += len(winners.nodes)
        empty = (*[np.zeros(0, np.int64)] * 3, np.zeros(0))
        return Expanded._make(map(np.concatenate, [*zip(empty, *arcs, strict=True), nodes]))

    def _first_tokens(self, start: History) -> _Tokens:
        count = len(self._batch.starts)
        recent = np.full((count, max(self._remembered, 1)), NO_WORD)
        recent[:, -1] = SENTENCE_END
        none = np.zeros(count, np.int64)
        histories, keys = np.full(count, start), np.zeros(count, np.uint64)
        return _Tokens(
            self._batch.starts, np.zeros(count), histories, recent, keys, none, none, np.zeros(count)
        )

    def _lattices(self, tokens: _Tokens) -> np.ndarray:
        return self._batch.lattice_of_node[tokens.nodes]

    def _outlooks(self, tokens: _Tokens) -> np.ndarray:
        return tokens.costs + self._remaining[tokens.nodes]

    def _limits(self, tokens: _Tokens) -> np.ndarray:
        """The worst outlook that each lattice keeps. The margin is for rounding."""
        best = np.full(len(self._batch.lattices), np.inf)
        np.minimum.at(best, self._lattices(tokens), self._outlooks(tokens))
        return best + self._beam + 1e-9 * (1000 + abs(best))

    def _merge(self, tokens: _Tokens) -> tuple[_Tokens, np.ndarray, _Tokens]:
        """The tokens that get a state, each one's place among the states, and each state's best token."""
        tokens = tokens[np.lexsort((tokens.costs, tokens.keys, tokens.nodes))]
        is_best = np.append(True, (np.diff(tokens.nodes) != 0) | (np.diff(tokens.keys) != 0))
        winners, places = tokens[is_best], is_best.cumsum() - 1
        kept = _ranks(self._lattices(winners), self._outlooks(winners)) < self._max_states
        return tokens[kept[places]], (kept.cumsum() - 1)[places[kept[places]]], winners[kept]

    def _send(self, tokens: _Tokens, states: np.ndarray, limits: np.ndarray) -> _Tokens:
        """The tokens that some states send down those of their arcs that look good enough."""
        batch = self._batch
        rows, arcs = self._promising_arcs(tokens, limits)
        sent = tokens[rows]
        sent.nodes, sent.sources, sent.origins = self._dag.targets[arcs], states[rows], arcs
        sent.changes = np.zeros(len(arcs)) if self._search.old_lm else -batch.graph[arcs]

        spoken = np.flatnonzero(batch.words[arcs] != NO_WORD)
        words = batch.words[arcs[spoken]]
        logprobs, histories = self._scorer.score_many(
            sent.histories[spoken].tolist(), batch.spellings[words].tolist()
        )
        sent.histories[spoken] = np.fromiter(histories, object, len(histories))
        sent.changes[spoken] += self._old_logprobs(sent.recent[spoken], words) - logprobs
        sent.costs += self.first_pass[arcs] + self.lm_weights[arcs] * sent.changes
        sent.recent[spoken] = recent = np.column_stack([sent.recent[spoken, 1:], words])
        sent.keys[spoken] = self._keys(sent.keys[spoken], recent) * (words != SENTENCE_END)
        return sent

    def _promising_arcs(self, tokens: _Tokens, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a token's row and an arc from its node."""
        if self._search.exact:
            self._sent += self._dag.degrees[tokens.nodes].sum()
            if self._sent * self._scorer.states_a_word > MOST_EXACT_TOKENS:
                raise self._batch.lattices[0].fault(
                    "it has too many paths for --exact: give a wide --beam instead"
                )
        rows, arcs = self._dag.arcs_from(tokens.nodes)
        lattices = self._batch.lattice_of_arc[arcs]
        outlooks = tokens.costs[rows] + self._guesses[arcs] + self._remaining[self._dag.targets[arcs]]
        kept = np.flatnonzero((outlooks <= limits[lattices]) & np.isfinite(outlooks))
        kept = kept[_ranks(lattices[kept], outlooks[kept]) < ARCS_A_STATE * self._max_states]
        return rows[kept], arcs[kept]

    def _keys(self, before: np.ndarray, recent: np.ndarray) -> np.ndarray:
        """A hash of the last words, or in an exact search of all the words."""
        keys, columns = (before, 1) if self._search.exact else (np.zeros_like(before), self._remembered)
        for words in recent.T[recent.shape[1] - columns :]:
            keys = mix_bits(keys + words.astype(np.uint64))
        return keys

    def _old_logprobs(self, recent: np.ndarray, words: np.ndarray) -> np.ndarray | float:
        if (old_lm := self._search.old_lm) is None:
            return 0.0
        before = recent[:, recent.shape[1] + 1 - old_lm.order :]
        context = np.where(
            before == SENTENCE_END, np.array(old_lm.start[-1:], np.uint64), self._old_keys[before]
        )
        return old_lm.logprobs(np.column_stack([context, self._old_keys[words]]))


def _ranks(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each value's place within its group, from 0 for the lowest."""
    order = np.lexsort((values, groups))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    return ranks
