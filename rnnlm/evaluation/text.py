"""The perplexity of a text under a trained model: alone, learning as it goes, or mixed with n-grams."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from rnnlm.config.schema import Mode
from rnnlm.corpus.text import is_regular_file, read_sentence_groups, split_words
from rnnlm.corpus.tokens import ORDINARY, tokenize
from rnnlm.errors import InputError, RnnlmError
from rnnlm.evaluation.dynamic import Dynamic, DynamicEvaluator
from rnnlm.evaluation.evaluator import text_evaluator
from rnnlm.evaluation.exact import exact_perplexity
from rnnlm.evaluation.mixing import best_weight, mix
from rnnlm.evaluation.perplexity import Perplexity, evaluation_shape, measure, perplexity
from rnnlm.formats.arpa import ArpaModel
from rnnlm.model.file import SavedModel
from rnnlm.model.parameters import Weights
from rnnlm.reader import Batch

# A file's path, "-" for standard input, or the sentences themselves.
Text = str | Path | Iterable[str]


@dataclass(frozen=True)
class Evaluation(Perplexity):
    """For characters and pieces, `tokens`, `oovs` and `ppl` are by unit, and two more figures are given."""

    ppl_word: float | None = None
    bits_per_character: float | None = None
    arpa_weight: float | None = None


class _Recorder:
    """Keeps the scores of a single sequence, which come in the text's order."""

    def __init__(self, logprobs: Callable[[Batch], np.ndarray]) -> None:
        self._logprobs = logprobs
        self.scores: list[np.ndarray] = []
        self.known: list[np.ndarray] = []

    def __call__(self, batch: Batch) -> np.ndarray:
        scores, mask = self._logprobs(batch), batch.mask
        self.scores.append(scores[mask > 0])
        self.known.append(mask[mask > 0] == ORDINARY)
        return scores


def evaluate(
    saved: SavedModel,
    weights: Weights,
    text: Text,
    mode: Mode,
    dynamic: Dynamic | None,
    arpa: ArpaModel | None,
    arpa_weight: float | None,
) -> Evaluation:
    """An `arpa_weight` of None stands for the one that is best on this text."""
    vocabulary = saved.vocabulary
    name = str(text) if isinstance(text, str | Path) else "the sentences"
    with _as_file(text, saved, read_twice=arpa is not None) as path:
        tokens = tokenize([path], vocabulary, saved.blank_lines, cache=False)
        if arpa is not None:
            groups = filter(None, read_sentence_groups(path, saved.blank_lines))
            ngram = np.concatenate([arpa.score([*map(vocabulary.units, group)]).logprobs for group in groups])

    if dynamic is None and arpa is None:
        measured = exact_perplexity(saved.graph, weights, tokens, vocabulary, mode, name)
    else:
        if dynamic is not None:
            learning = DynamicEvaluator(saved, weights.backend, dynamic)
            shape, logprobs = learning.shape, learning.logprobs
        else:
            shape = evaluation_shape(tokens)
            logprobs = text_evaluator(saved.graph, weights, shape, tokens.tokens).logprobs
        recorder = _Recorder(logprobs)
        measured = measure(logprobs if arpa is None else recorder, tokens, vocabulary, mode, shape, name)
    if not math.isfinite(measured.logprob):
        remedy = "lower --dynamic-rate" if dynamic else "its state overflows on this text"
        raise RnnlmError(f"{name}: the model's probabilities are not finite: {remedy}")

    result = Evaluation(**asdict(measured))
    if arpa is not None:
        result = _mixed(result, recorder, ngram, arpa_weight)
    if vocabulary.unit != "word":
        result = replace(
            result,
            ppl_word=perplexity(result.logprob, result.words + result.sentences),
            bits_per_character=-result.logprob / math.log(2) / tokens.characters,
        )
    return result


def _mixed(alone: Evaluation, recorder: _Recorder, ngram: np.ndarray, weight: float | None) -> Evaluation:
    network, known = np.concatenate(recorder.scores, dtype=np.float64), np.concatenate(recorder.known)
    if weight is None:
        weight = best_weight(network, ngram)
    scores = mix(network, ngram, weight)
    logprob = float(scores.sum())
    return replace(
        alone,
        logprob=logprob,
        ppl=perplexity(logprob, alone.tokens),
        ppl_known=perplexity(float(scores[known].sum()), alone.tokens - alone.oovs),
        arpa_weight=weight,
    )


@contextmanager
def _as_file(text: Text, saved: SavedModel, read_twice: bool) -> Iterator[Path]:
    """The text's own file if that will do, or else a temporary copy."""
    sentences: Iterable[list[str]]
    if not isinstance(text, str | Path):
        sentences = [*map(split_words, text)]
        if not any(sentences):
            raise InputError("there is no sentence to evaluate")
    elif read_twice and not is_regular_file(text):
        sentences = (words for group in read_sentence_groups(text, saved.blank_lines) for words in group)
    else:
        yield Path(text)
        return
    with tempfile.NamedTemporaryFile(prefix="rnnlm-") as copy:
        copy.writelines(f"{' '.join(words)}\n".encode() for words in sentences)
        copy.flush()
        yield Path(copy.name)
