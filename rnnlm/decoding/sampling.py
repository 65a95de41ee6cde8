"""Drawing sentences from a model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rnnlm.corpus.vocab import Vocabulary
from rnnlm.decoding.prediction import Predictor
from rnnlm.errors import InputError, RnnlmError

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

    def choose(self, logprobs: np.ndarray, point: float) -> int:
        """The word at `point`, from 0 up to 1, of the distribution's running sum."""
        if self.temperature < 1e-20:
            return int(logprobs.argmax())
        if self.temperature != 1:
            logprobs = (logprobs - logprobs.max()) / self.temperature
        odds = np.exp(logprobs)
        if self.top_k is None and self.top_p == 1:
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
    ids: list[int] = field(default_factory=list)  # </s>, the prompt, and what has been drawn
    fed: int = 0


def draw_sentences(
    predictor: Predictor,
    vocabulary: Vocabulary,
    sampler: Sampler,
    prompt: list[str],
    count: int,
    max_length: int,
    seed: int | None,
) -> Iterator[str]:
    """Each sentence has random numbers of its own, so it does not depend on how many others are drawn."""
    entropy = np.random.SeedSequence(seed).entropy
    start = [vocabulary.eos, *vocabulary.encode(prompt)]
    # The prompt is shown as it was written, unknown words included.
    written, decoded = " ".join(prompt), vocabulary.decode(start[1:])
    waiting = (
        _Draft(number, np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[number])), [*start])
        for number in range(count)
    )
    sequences = [next(waiting, None) for _ in range(predictor.sequences)]
    finished: dict[int, str] = {}
    for wanted in range(count):
        while wanted not in finished:
            words = [draft.ids[draft.fed] if draft else 0 for draft in sequences]
            logprobs = predictor.advance(words, [bool(draft and draft.fed) for draft in sequences])
            for sequence, draft in enumerate(sequences):
                if draft is None:
                    continue
                draft.fed += 1
                if draft.fed < len(draft.ids):
                    continue
                word = sampler.choose(logprobs[sequence], draft.random.random())
                if word != vocabulary.eos:
                    draft.ids.append(word)
                if word == vocabulary.eos or len(draft.ids) - len(start) >= max_length:
                    finished[draft.number] = written + vocabulary.decode(draft.ids[1:])[len(decoded) :]
                    sequences[sequence] = next(waiting, None)
        # Byte pieces can spell a line end.
        yield " ".join(finished.pop(wanted).split())
