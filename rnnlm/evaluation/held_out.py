"""A text to evaluate: its tokens, and an n-gram model's scores for them."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from rnnlm.corpus.text import is_regular_file, read_lines, read_sentence_groups
from rnnlm.corpus.tokens import tokenize
from rnnlm.errors import InputError, RnnlmError
from rnnlm.evaluation.perplexity import Evaluation, Passage, Scorer, measure, read_passages
from rnnlm.evaluation.scoring import Settings
from rnnlm.model.file import SavedModel

# A file's path, "-" for standard input, or the sentences themselves.
Text = str | Path | Iterable[str]


class HeldOutText:
    def __init__(self, text: Text, saved: SavedModel, settings: Settings) -> None:
        self.name = str(text) if isinstance(text, str | Path) else "the sentences"
        self.vocabulary, self._mode = saved.vocabulary, settings.mode or saved.mode
        self.ngram_logprobs: np.ndarray | None = None
        with _as_file(text, read_twice=settings.arpa is not None) as path:
            self.file = tokenize([path], self.vocabulary, saved.blank_lines, ids=settings.ids, cache=False)
            if settings.arpa is not None:
                markers, ids = self.vocabulary.markers, bool(settings.ids)
                groups = filter(None, read_sentence_groups(path, saved.blank_lines, markers=markers, ids=ids))
                units = ([*map(self.vocabulary.units, group)] for group in groups)
                self.ngram_logprobs = np.concatenate([settings.arpa.score(group).logprobs for group in units])

    def passages(self, length: int) -> Iterator[Passage]:
        return read_passages(self.file, self.vocabulary, self._mode, length)

    def measure(self, scorer: Scorer, passages: Iterable[Passage], settings: Settings) -> Evaluation:
        result = measure(scorer, passages, self.file, self.vocabulary.unit, self.name)
        if not math.isfinite(result.logprob):
            given_rate = settings.dynamic and settings.dynamic.rate
            remedy = (
                "lower --dynamic-rate, or leave it out" if given_rate else "its state overflows on this text"
            )
            raise RnnlmError(f"{self.name}: the model's probabilities are not finite: {remedy}")
        return replace(result, arpa_weight=None if settings.arpa is None else settings.ngram_share)


@contextmanager
def _as_file(text: Text, read_twice: bool) -> Iterator[Path]:
    """The text's own file if that will do, or else a temporary copy."""
    lines: Iterable[str]
    if not isinstance(text, str | Path):
        # Each string is one sentence, whatever it holds. A file's lines come with their line ends.
        lines = [sentence.removesuffix("\n").replace("\r", " ").replace("\n", " ") for sentence in text]
        if not any(map(str.split, lines)):
            raise InputError("there is no sentence to evaluate")
    elif read_twice and not is_regular_file(text):
        lines = read_lines(text)
    else:
        yield Path(text)
        return
    with tempfile.NamedTemporaryFile(prefix="rnnlm-") as copy:
        copy.writelines(f"{line}\n".encode() for line in lines)
        copy.flush()
        yield Path(copy.name)
