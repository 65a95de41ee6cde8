"""What `rnnlm eval` and `Model.perplexity` call."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rnnlm.evaluation.held_out import HeldOutText, Text
from rnnlm.evaluation.mixing import check_mixture
from rnnlm.evaluation.perplexity import Evaluation
from rnnlm.evaluation.scoring import Combiner, Member, NetworkScorer, Settings
from rnnlm.evaluation.tuning import Tuner

logger = logging.getLogger("rnnlm")


def evaluate_texts(
    members: Sequence[Member],
    texts: Sequence[Text],
    settings: Settings,
    tune_on: Text | None = None,
    only_arpa_weight: bool = False,
) -> Iterator[Evaluation]:
    """Evaluate each text afresh, after any tuning. With no texts, the result is that of `tune_on`.

    The first model says how text is read.
    """
    first, _ = members[0]
    settings = replace(settings, mode=settings.mode or first.mode)
    if settings.arpa is not None:
        check_mixture(first.vocabulary, settings.arpa, settings.ngram_share)
    # All are read first, so that a misspelt name costs no hour of tuning.
    held_out = [HeldOutText(text, first, settings) for text in texts] if tune_on is not None else None
    tuned = None
    if tune_on is not None:
        settings, result = _tune(members, HeldOutText(tune_on, first, settings), settings, only_arpa_weight)
        tuned = result.tuned
        if not texts:
            yield result
    for text in held_out or (HeldOutText(text, first, settings) for text in texts):
        yield replace(_evaluate(members, text, settings), tuned=tuned)


def _evaluate(members: Sequence[Member], text: HeldOutText, settings: Settings) -> Evaluation:
    networks = [NetworkScorer(member, text.vocabulary, text.file, settings) for member in members]
    combine = Combiner(settings, text.ngram_logprobs)
    passages = text.passages(settings.passage_tokens)
    return text.measure(lambda passage: combine([score(passage) for score in networks]), passages, settings)


def _tune(
    members: Sequence[Member], text: HeldOutText, settings: Settings, only_arpa_weight: bool
) -> tuple[Settings, Evaluation]:
    tuner = Tuner(members, text, settings)
    if only_arpa_weight:
        tuner.tune_arpa_weight()
    else:
        tuner.tune_all()
    result = tuner.result()
    options = " ".join(_as_option(name, value) for name, value in tuner.chosen.items())
    logger.info(f"best on {text.name}: {options or 'nothing is left to tune'} (perplexity {result.ppl:.2f})")
    return tuner.settings, result if only_arpa_weight else replace(result, tuned=tuner.chosen)


def _as_option(name: str, value: Any) -> str:
    return f"--{name.replace('_', '-')} {','.join(map(str, value)) if isinstance(value, tuple) else value}"
