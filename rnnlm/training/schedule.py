"""The learning rate, averaging and the end of a run. All follow from the epochs so far."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

from rnnlm.config.schema import TrainConfig
from rnnlm.training.progress import EpochResult

History = Sequence[EpochResult]


def improvements(history: History) -> list[bool]:
    """Whether each epoch's validation perplexity was below the best before it."""
    return [result.val_ppl < best for result, best in zip(history, _best_before(history), strict=False)]


def epoch_rates(train: TrainConfig, history: History, epoch_tokens: int) -> Callable[[int], float]:
    """The next epoch's rate, before warm-up, as a function of the tokens that the epoch has done."""
    assert train.lrate is not None
    rate, done = train.lrate, len(history)
    if train.schedule == "linear":
        left = (train.epochs - done) * epoch_tokens
        falling = train.decay_share * train.epochs * epoch_tokens
        return lambda tokens: rate * min(1.0, (left - tokens) / falling)
    if train.schedule == "halve":
        rate *= 0.5 ** improvements(history).count(False)
    elif train.schedule == "decay":
        rate *= train.decay ** max(0, done + 1 - train.decay_after)
    return lambda tokens: rate


def warm_up(train: TrainConfig, steps_done: int) -> float:
    """The share of the rate that the next step takes."""
    return (steps_done + 1) / train.warmup_steps if steps_done < train.warmup_steps else 1.0


def may_average(train: TrainConfig) -> bool:
    return train.average_after is not None or train.average_patience is not None


def is_averaging(train: TrainConfig, history: History) -> bool:
    """Whether the epoch after `history` adds to the average of the weights."""
    if train.average_after is not None and len(history) >= train.average_after:
        return True
    if train.average_patience is None:
        return False
    late_epochs = history[train.average_patience :]
    return any(late.val_ppl > best for late, best in zip(late_epochs, _best_before(history), strict=False))


def is_finished(train: TrainConfig, history: History) -> bool:
    if len(history) >= train.epochs:
        return True
    patience = train.patience
    return patience is not None and len(history) >= patience and not any(improvements(history)[-patience:])


def _best_before(history: History) -> list[float]:
    return list(accumulate((result.val_ppl for result in history), min, initial=math.inf))
