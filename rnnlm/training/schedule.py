"""How far a run has come, and what follows from that: the learning rate, averaging and the end."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

from msgspec import Struct, field

from rnnlm.config.schema import TrainSettings


class EpochResult(Struct, frozen=True, omit_defaults=True):
    """A line of metrics.jsonl. `train_seconds` is the training pass, and `seconds` adds validation."""

    epoch: int
    lrate: float
    train_ppl: float
    val_ppl: float
    train_tokens: int
    val_tokens: int
    train_seconds: float
    seconds: float
    # For units other than words.
    val_ppl_word: float | None = None
    val_bits_per_character: float | None = None


class Progress(Struct):
    history: list[EpochResult] = field(default_factory=list)
    # The reader's position. Passes and epochs differ only under train.epoch_words.
    pass_number: int = 1
    pass_batches: int = 0
    # Of the epoch under way.
    tokens: int = 0
    train_seconds: float = 0.0

    @property
    def epoch(self) -> int:
        """The epoch under way, from 1."""
        return len(self.history) + 1


History = Sequence[EpochResult]


def improvements(history: History) -> list[bool]:
    """Whether each epoch's validation perplexity was below the best before it."""
    return [result.val_ppl < best for result, best in zip(history, _best_before(history), strict=False)]


def epoch_rates(train: TrainSettings, history: History, epoch_tokens: int) -> Callable[[int], float]:
    """The next epoch's rate, before warm-up, as a function of the tokens that the epoch has done."""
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


def warm_up(train: TrainSettings, steps_done: int) -> float:
    """The share of the rate that the next step takes."""
    return (steps_done + 1) / train.warmup_steps if steps_done < train.warmup_steps else 1.0


def may_average(train: TrainSettings) -> bool:
    return train.average_share > 0 or train.average_after is not None or train.average_patience is not None


def average_share(train: TrainSettings, history: History) -> float:
    """In the epoch after `history`: the share of its steps that the average spans, or 0 before it starts."""
    if train.average_after is None and train.average_patience is None:
        return train.average_share
    started = train.average_after is not None and len(history) >= train.average_after
    if train.average_patience is not None:
        late_epochs = zip(history[train.average_patience :], _best_before(history), strict=False)
        started |= any(late.val_ppl > best for late, best in late_epochs)
    return (train.average_share or 1.0) * started


def is_finished(train: TrainSettings, history: History) -> bool:
    if len(history) >= train.epochs:
        return True
    patience = train.patience
    return patience is not None and len(history) >= patience and not any(improvements(history)[-patience:])


def _best_before(history: History) -> list[float]:
    return list(accumulate((result.val_ppl for result in history), min, initial=math.inf))
