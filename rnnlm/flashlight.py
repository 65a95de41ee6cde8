"""A model as the language model of flashlight's CTC decoders, which torchaudio's `ctc_decoder` wraps."""

from collections.abc import Sequence
from typing import Any

from rnnlm.corpus.markers import EOS
from rnnlm.decoding.histories import History, WordScorer
from rnnlm.errors import import_extra

_decoder: Any = import_extra("flashlight.lib.text.decoder", "flashlight", "build it as docs/decoders.md says")

# A step reads all the weights, so it costs little more for this many states than for one.
STATES_A_STEP = 16


class FlashlightLM(_decoder.LM):
    """`words` are the decoder's words by index, as the model spells them. Scores are natural logs.

    It serves one utterance at a time, and keeps that one's states until the next starts.
    """

    def __init__(self, scorer: WordScorer, words: Sequence[str]) -> None:
        super().__init__()
        self._scorer, self._words = scorer, words
        # For each of the decoder's states: ln P of its last word, and the history that ends with that.
        self._scored: dict[Any, tuple[float, History]] = {}
        self._waiting: dict[Any, History] = {}  # the states that the network has not read, the latest last

    def start(self, start_with_nothing: bool) -> Any:
        state = _decoder.LMState()
        self._scored, self._waiting = {state: (0.0, self._scorer.start())}, {}
        return state

    def score(self, state: Any, index: int) -> tuple[Any, float]:
        return self._extend(state, index, self._words[index])

    def finish(self, state: Any) -> tuple[Any, float]:
        return self._extend(state, -1, EOS)

    def _extend(self, state: Any, index: int, word: str) -> tuple[Any, float]:
        child = state.child(index)
        if child not in self._scored:
            if state in self._waiting:
                self._step(state)
            self._scored[child] = self._scorer.score(self._scored[state][1], word)
            self._waiting[child] = self._scored[child][1]
        return child, self._scored[child][0]

    def _step(self, state: Any) -> None:
        """Have the network read this state, with the latest others, which the search may soon want."""
        histories = [self._waiting.pop(state)]
        while self._waiting and len(histories) < STATES_A_STEP:
            histories.append(self._waiting.popitem()[1])
        self._scorer.score_many(histories, [EOS] * len(histories))
