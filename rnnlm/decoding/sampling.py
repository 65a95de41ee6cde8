"""Drawing text from a model."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from rnnlm.corpus.units import SPACE
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.decoding.pool import ZERO, Slot, StatePool
from rnnlm.decoding.trie import stream_logprobs
from rnnlm.errors import InputError, RnnlmError

DRAFTS_AT_ONCE = 32
# A draw first picks a block of this many words, since a running sum over all of them is slow.
_BLOCK = 128


@dataclass(frozen=True)
class Sampler:
    """Turns a distribution into a choice: the temperature first, then top-k, then top-p."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature <= 1e30:
            raise InputError(f"the temperature must be a number from 0 up, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be at least 1, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}")

    @property
    def is_plain(self) -> bool:
        return self.temperature == self.top_p == 1 and self.top_k is None

    def choose(self, logprobs: np.ndarray, point: float) -> int:
        """The word at `point`, from 0 up to 1, of the distribution's running sum."""
        if self.temperature < 1e-20:
            return int(logprobs.argmax())
        if self.temperature != 1:
            logprobs = (logprobs - logprobs.max()) / self.temperature
        odds = np.exp(logprobs)
        if self.top_k is None and self.top_p == 1:
            if len(odds) <= 8 * _BLOCK:
                return _locate(odds, point)[0]
            firsts = np.arange(0, len(odds), _BLOCK)
            block, point = _locate(np.add.reduceat(odds, firsts), point)
            return block * _BLOCK + _locate(odds[block * _BLOCK :][:_BLOCK], point)[0]
        # Sorting the values alone is many times faster than sorting the words by them.
        falling = np.sort(odds)[::-1][: self.top_k]
        running = falling.cumsum(dtype=np.float64)
        kept = falling[: running.searchsorted(self.top_p * running[-1]) + 1]
        rank, _ = _locate(kept, point)
        return int(np.flatnonzero(odds == kept[rank])[np.count_nonzero(kept[:rank] == kept[rank])])


def _locate(odds: np.ndarray, point: float) -> tuple[int, float]:
    """Which of the odds holds the point, and where within it."""
    running = np.add.accumulate(odds.astype(np.float64))
    place = min(point, 1 - 1e-12) * running.item(-1)
    if math.isnan(place):
        raise RnnlmError("the model's state overflowed while sampling: try a shorter prompt or length")
    index = int(running.searchsorted(place, "right"))
    return index, max(0.0, 1 - (running.item(index) - place) / odds.item(index))


@dataclass
class _Draft:
    number: int
    random: np.random.Generator
    slot: Slot  # the state before `last`
    last: int
    ids: list[int] = field(default_factory=list)  # those that have been drawn


@dataclass(frozen=True)
class Extent:
    """How far to draw: a sentence, of at most `units`, or a passage of just so many."""

    units: int
    passage: bool
    carries_state: bool  # across line ends


def draw_texts(
    pool: StatePool, sampler: Sampler, prompt: str, count: int, extent: Extent, seed: int | None
) -> Iterator[str]:
    """Each text has random numbers of its own, so it does not depend on how many others are drawn."""
    eos, entropy = pool.vocabulary.eos, np.random.SeedSequence(seed).entropy
    given, fresh = Prompt(pool.vocabulary, prompt), Slot(pool, ZERO)
    # A draft's last unit is fed in the same step that draws the next.
    *before, last = eos, *(given.ids if extent.carries_state else given.last_line)
    start = Slot(pool, stream_logprobs(pool, ZERO, np.array(before))[1]) if before else fresh
    waiting = (
        _Draft(
            number, np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[number])), start, last
        )
        for number in range(count)
    )
    drafts: list[_Draft] = []
    finished: dict[int, list[int]] = {}
    for wanted in range(count):
        while wanted not in finished:
            drafts += islice(waiting, DRAFTS_AT_ONCE - len(drafts))
            _draw_next(pool, sampler, drafts)
            for draft in drafts:
                ended = draft.last == eos and not extent.passage
                if not ended:
                    draft.ids.append(draft.last)
                if ended or len(draft.ids) == extent.units:
                    finished[draft.number] = draft.ids
                if draft.last == eos and not extent.carries_state:
                    draft.slot = fresh
            drafts = [draft for draft in drafts if draft.number not in finished]
        yield given.continued(finished.pop(wanted))


def _draw_next(pool: StatePool, sampler: Sampler, drafts: list[_Draft]) -> None:
    reserved, stages = pool.vocabulary.reserved, pool.output.stages
    # Reshaping the distribution, or leaving words out of it, needs all of it.
    if not sampler.is_plain or len(reserved):
        stages = None
    sources, units = [draft.slot.number for draft in drafts], [draft.last for draft in drafts]
    slots, logprobs = pool.step(stages.parts if stages else pool.output.distribution, sources, units)
    points = [draft.random.random() for draft in drafts]
    if stages:
        parts, points = map(list, zip(*map(_locate, np.exp(logprobs), points), strict=True))
        firsts = stages.first_words[parts].tolist()
        logprobs = [logits - logits.max() for logits in pool.ask(stages.words, slots, parts)]
    else:
        firsts = [0] * len(drafts)
        if len(reserved):
            logprobs[:, reserved] = -np.inf
    for draft, slot, first, own, point in zip(drafts, slots, firsts, logprobs, points, strict=True):
        draft.slot, draft.last = Slot(pool, slot), first + sampler.choose(own, point)


class Prompt:
    """The text that drawing starts from. It is shown as it was written, unknown words included."""

    def __init__(self, vocabulary: Vocabulary, text: str) -> None:
        self._vocabulary, self._text = vocabulary, text
        *lines, self.last_line = (vocabulary.encode(vocabulary.split(line)) for line in text.split("\n"))
        self._ends_in_space = bool(self.last_line) and text[-1].isspace()
        if self._ends_in_space and vocabulary.unit == "char" and SPACE in vocabulary.names:
            self.last_line += vocabulary.lookup([SPACE])
        self.ids = [*(unit for line in lines for unit in (*line, vocabulary.eos)), *self.last_line]

    def continued(self, drawn: list[int]) -> str:
        vocabulary = self._vocabulary
        if vocabulary.unit == "byte":
            return self._text + vocabulary.decode_bytes(drawn).decode(errors="surrogateescape")
        lines = [[*self.last_line]]
        for unit in drawn:
            if unit == vocabulary.eos:
                lines.append([])
            else:
                lines[-1].append(unit)
        first, *others = map(vocabulary.decode, lines)
        first = first[len(vocabulary.decode(self.last_line)) :]
        if self._ends_in_space:
            first = first.lstrip()
        elif first and not self.last_line and self._text[-1:].strip():
            first = f" {first}"  # after a marker
        # Byte pieces can spell a line end.
        return self._text + "\n".join(re.sub(r"\s", " ", line) for line in (first, *others))
